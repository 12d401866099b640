#include "collectives/net/request.h"

#include <csignal>
#include <ctime>
#include <utility>

#include "base/thread.h"

namespace shoal::net {
namespace {

// Gloo writes to sockets in a way that raises SIGPIPE once the peer is gone. While one of these
// lives, that spares the calling thread.
class PipeSignalGuard {
 public:
  PipeSignalGuard() {
    if (OnBackgroundThread()) return;  // Which takes no such signal.
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    sigset_t before;
    pthread_sigmask(SIG_BLOCK, &pipe_, &before);
    was_blocked_ = sigismember(&before, SIGPIPE) == 1;
  }
  PipeSignalGuard(const PipeSignalGuard&) = delete;
  PipeSignalGuard& operator=(const PipeSignalGuard&) = delete;

  ~PipeSignalGuard() {
    if (was_blocked_) return;
    const timespec no_wait = {};
    sigtimedwait(&pipe_, nullptr, &no_wait);
    pthread_sigmask(SIG_UNBLOCK, &pipe_, nullptr);
  }

 private:
  sigset_t pipe_ = {};
  bool was_blocked_ = true;
};

}  // namespace

Request Request::Send(Network& network, int peer, Tag tag, Bytes data) {
  if (data.empty()) return {};
  const PipeSignalGuard guard;
  return {peer, network.Send(peer, static_cast<int>(tag), data)};
}

Request Request::Receive(Network& network, int peer, Tag tag, Bytes data) {
  if (data.empty()) return {};
  const PipeSignalGuard guard;
  return {peer, network.Receive(peer, static_cast<int>(tag), data)};
}

Request::Request(int peer, absl::StatusOr<std::unique_ptr<Network::Request>> request)
    : peer_(peer),
      ended_(!request.ok()),
      status_(request.status()),
      request_(std::move(request).value_or(nullptr)) {}

bool Request::Wait() {
  if (ended_) return true;
  const absl::StatusOr<bool> outcome = request_->Wait();
  status_ = outcome.status();
  ended_ = outcome.value_or(true);
  return ended_;
}

}  // namespace shoal::net
