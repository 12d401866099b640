#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_PARCEL_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_PARCEL_H_

#include <memory>

#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/gloo/network.h"

namespace shoal::hierarchical {

// What travels under each of a network's tags.
enum class Tag : uint8_t {
  // Among leaders.
  kHeader,
  kFirstExchange,
  kSecondExchange,
  // Among all ranks.
  kPairwise,
  kFarewell,
  kDoorbell,
  kFrame,
  kReceipt,
};

// A Network::Request that remembers how it ended. One that could not be posted has ended in that
// error, and an empty one has ended well. Wake is thread-safe.
class Parcel {
 public:
  static Parcel Send(Network& network, int peer, Tag tag, Bytes data);
  static Parcel Receive(Network& network, int peer, Tag tag, Bytes data);

  Parcel() = default;

  int peer() const { return peer_; }
  bool ended() const { return ended_; }
  const absl::Status& status() const { return status_; }

  // Returns ended(), once that is true or after Wake.
  bool Wait();
  void Wake() {
    if (request_ != nullptr) request_->Wake();
  }

 private:
  Parcel(int peer, absl::StatusOr<std::unique_ptr<Network::Request>> request);

  int peer_ = 0;
  bool ended_ = true;
  absl::Status status_;
  std::unique_ptr<Network::Request> request_;
};

// Receives one message of a fixed size, whose last byte is not zero, with no thread waiting for
// it. Gloo has no way to ask whether a receive has ended, so this looks at that byte. For one
// thread at a time.
class Letterbox {
 public:
  enum class State : uint8_t { kEmpty, kFull, kDisconnected };

  // `data` must be zeroed, and outlive this.
  void Open(Network& network, int peer, Tag tag, Bytes data);

  // Makes no system call.
  State Look();

 private:
  const std::byte* last_ = nullptr;
  Parcel parcel_;
};

// Gloo writes to sockets in a way that raises SIGPIPE once the peer is gone. While one of these
// lives, that spares the calling thread, and the threads that it starts.
class PipeSignalGuard {
 public:
  PipeSignalGuard();
  PipeSignalGuard(const PipeSignalGuard&) = delete;
  PipeSignalGuard& operator=(const PipeSignalGuard&) = delete;
  ~PipeSignalGuard();

 private:
  bool was_blocked_ = true;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_PARCEL_H_
