#include "ipc/endpoint.h"

#include <fcntl.h>
#include <poll.h>

#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "base/poll.h"
#include "base/status.h"
#include "base/thread.h"
#include "base/wire.h"
#include "ipc/socket.h"

namespace shoal::ipc {
namespace {

// The reply to a request, with the descriptor if it is on offer. Any other reply says why a
// descriptor that is on offer could not be sent.
constexpr absl::string_view kReply = "!";

UninheritedFd Duplicate(int fd) {
  return UninheritedFd::Open([fd] { return fcntl(fd, F_DUPFD_CLOEXEC, 0); });
}

class Endpoint {
 public:
  absl::StatusOr<Address> Start() {
    const std::lock_guard lock(mutex_);
    if (listener_.valid()) return address_;
    SHOAL_ASSIGN_OR_RETURN(UninheritedFd listener, Listen(address_));
    spare_ = Duplicate(listener.get());
    if (!spare_.valid()) return ErrnoError("setting a descriptor aside");
    SHOAL_ASSIGN_OR_RETURN(
        std::thread thread,
        StartThread("shoal-endpoint", [this, fd = listener.get()] { Serve(fd); }));
    thread.detach();  // The endpoint lives as long as the process.
    listener_ = std::move(listener);
    return address_;
  }

  void Add(const Token& secret, int fd) {
    const std::lock_guard lock(mutex_);
    offers_[secret] = fd;
  }

  void Withdraw(const Token& secret) {
    const std::lock_guard lock(mutex_);
    offers_.erase(secret);
  }

 private:
  [[noreturn]] void Serve(int listener) {
    std::vector<UninheritedFd> callers;
    std::vector<pollfd> watched;
    while (true) {
      watched.clear();
      for (const UninheritedFd& caller : callers) watched.push_back({caller.get(), POLLIN});
      watched.push_back({listener, POLLIN});
      if (poll(watched.data(), watched.size(), -1) <= 0) continue;
      for (size_t i = 0; i < callers.size(); ++i) {
        if (watched[i].revents != 0) Answer(std::exchange(callers[i], {}));
      }
      std::erase_if(callers, [](const UninheritedFd& caller) { return !caller.valid(); });
      if (!spare_.valid()) spare_ = Duplicate(listener);
      if (watched.back().revents == 0) continue;
      absl::StatusOr<UninheritedFd> caller = Accept(listener);
      if (absl::IsResourceExhausted(caller.status()) && spare_.valid()) {
        spare_ = {};
        caller = Accept(listener);
      }
      if (caller.ok()) {
        callers.push_back(*std::move(caller));
      } else if (absl::IsResourceExhausted(caller.status())) {
        std::this_thread::sleep_for(kWatchInterval);  // The caller stays in the backlog.
      }
    }
  }

  void Answer(UninheritedFd caller) {
    const absl::StatusOr<Message> request = Receive(caller.get(), Deadline::After({}));
    Token secret;
    if (!request.ok() || !Decode(request->bytes, secret)) return;
    // Held while sending, so that the owner can't close the descriptor meanwhile.
    const std::lock_guard lock(mutex_);
    const auto offer = offers_.find(secret);
    const absl::Status sent =
        Send(caller.get(), kReply, offer == offers_.end() ? -1 : offer->second);
    if (!sent.ok()) Send(caller.get(), sent.message()).IgnoreError();
  }

  const Address address_ = Token::Random();
  std::mutex mutex_;
  UninheritedFd listener_;
  std::map<Token, int> offers_;

  // Given up to accept a caller when the process is at its limit of descriptors, of which that
  // caller could learn only by timing out. The service thread's, once that runs.
  UninheritedFd spare_;
};

}  // namespace

absl::StatusOr<Address> OwnAddress() { return PerProcess<Endpoint>().Start(); }

absl::Status Probe(const Address& address) {
  const absl::Status status = Connect(address).status();
  // A full backlog still proves a listener.
  return absl::IsUnavailable(status) ? absl::OkStatus() : status;
}

absl::StatusOr<std::unique_ptr<FdExport>> FdExport::Create(int fd) {
  SHOAL_ASSIGN_OR_RETURN(const Address address, OwnAddress());
  const Token secret = Token::Random();
  PerProcess<Endpoint>().Add(secret, fd);
  return std::unique_ptr<FdExport>(new FdExport({address, secret}));
}

FdExport::~FdExport() {
  if (!stamp_.inherited()) PerProcess<Endpoint>().Withdraw(handle_.secret);
}

absl::StatusOr<UniqueFd> Fetch(const FdHandle& handle, Deadline deadline) {
  absl::StatusOr<UninheritedFd> socket;
  SHOAL_RETURN_IF_ERROR(PollUntil(deadline, [&] {
                          socket = Connect(handle.address);
                          return !absl::IsUnavailable(socket.status());
                        }).status());
  if (!socket.ok()) return socket.status();
  SHOAL_RETURN_IF_ERROR(Send(socket->get(), Encode(handle.secret)));
  SHOAL_ASSIGN_OR_RETURN(Message reply, Receive(socket->get(), deadline));
  if (reply.bytes != kReply) {
    return absl::ResourceExhaustedError("the peer could not pass a descriptor: " + reply.bytes);
  }
  if (!reply.fd.valid()) return absl::PermissionDeniedError("the peer makes no such offer");
  return std::move(reply.fd);
}

}  // namespace shoal::ipc
