#ifndef SHOAL_COLLECTIVES_NET_REQUEST_H_
#define SHOAL_COLLECTIVES_NET_REQUEST_H_

#include <memory>

#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/gloo/network.h"

namespace shoal::net {

// What travels under each of a network's tags.
enum class Tag : uint8_t {
  // Among leaders.
  kHeader,
  kFirstExchange,
  kSecondExchange,
  // Among all ranks.
  kPairwise,
  kMessage,
};

// A Network::Request that remembers how it ended. One that could not be posted has ended in that
// error, and an empty one has ended well. Wake is thread-safe.
class Request {
 public:
  static Request Send(Network& network, int peer, Tag tag, Bytes data);
  static Request Receive(Network& network, int peer, Tag tag, Bytes data);

  Request() = default;

  int peer() const { return peer_; }
  bool ended() const { return ended_; }
  const absl::Status& status() const { return status_; }

  // Returns ended(), once that is true or after Wake.
  bool Wait();
  void Wake() {
    if (request_ != nullptr) request_->Wake();
  }

 private:
  Request(int peer, absl::StatusOr<std::unique_ptr<Network::Request>> request);

  int peer_ = 0;
  bool ended_ = true;
  absl::Status status_;
  std::unique_ptr<Network::Request> request_;
};

}  // namespace shoal::net

#endif  // SHOAL_COLLECTIVES_NET_REQUEST_H_
