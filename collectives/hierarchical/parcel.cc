#include "collectives/hierarchical/parcel.h"

#include <csignal>
#include <ctime>
#include <utility>

#include "base/thread.h"

namespace shoal::hierarchical {
namespace {

sigset_t PipeSignal() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGPIPE);
  return set;
}

// The kernel may be writing the byte. Only a hint: Wait is what orders the message's contents.
[[gnu::no_sanitize_thread, gnu::noinline]] bool IsSet(const std::byte* byte) {
  return *static_cast<const volatile std::byte*>(byte) != std::byte{0};
}

}  // namespace

Parcel Parcel::Send(Network& network, int peer, Tag tag, Bytes data) {
  if (data.empty()) return {};
  const PipeSignalGuard guard;
  return {peer, network.Send(peer, static_cast<int>(tag), data)};
}

Parcel Parcel::Receive(Network& network, int peer, Tag tag, Bytes data) {
  if (data.empty()) return {};
  const PipeSignalGuard guard;
  return {peer, network.Receive(peer, static_cast<int>(tag), data)};
}

Parcel::Parcel(int peer, absl::StatusOr<std::unique_ptr<Network::Request>> request)
    : peer_(peer),
      ended_(!request.ok()),
      status_(request.status()),
      request_(std::move(request).value_or(nullptr)) {}

bool Parcel::Wait() {
  if (ended_) return true;
  const absl::StatusOr<bool> outcome = request_->Wait();
  status_ = outcome.status();
  ended_ = outcome.value_or(true);
  return ended_;
}

void Letterbox::Open(Network& network, int peer, Tag tag, Bytes data) {
  last_ = &data.back();
  parcel_ = Parcel::Receive(network, peer, tag, data);
}

Letterbox::State Letterbox::Look() {
  if (!parcel_.ended()) {
    // With its last byte in, the receive ends at once. A woken wait still reports a lost peer.
    if (!IsSet(last_)) parcel_.Wake();
    if (!parcel_.Wait()) return State::kEmpty;
  }
  return parcel_.status().ok() ? State::kFull : State::kDisconnected;
}

PipeSignalGuard::PipeSignalGuard() {
  if (OnBackgroundThread()) return;  // Which takes no such signal.
  const sigset_t pipe = PipeSignal();
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &pipe, &before);
  was_blocked_ = sigismember(&before, SIGPIPE) == 1;
}

PipeSignalGuard::~PipeSignalGuard() {
  if (was_blocked_) return;
  const sigset_t pipe = PipeSignal();
  const timespec no_wait = {};
  sigtimedwait(&pipe, nullptr, &no_wait);
  pthread_sigmask(SIG_UNBLOCK, &pipe, nullptr);
}

}  // namespace shoal::hierarchical
