// How ranks on different machines open their control connections.
//
// Each listens on the first of Gloo's interfaces, and publishes the address with a random token.
// Of every two, the higher rank connects, and each shows the other's token. Whoever does not is
// dropped, and holds nobody up. The listener closes once all ranks have come.

#ifndef SHOAL_COLLECTIVES_NET_CONTROL_HANDSHAKE_H_
#define SHOAL_COLLECTIVES_NET_CONTROL_HANDSHAKE_H_

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/fork.h"
#include "base/token.h"
#include "collectives/topology.h"
#include "rendezvous/rank_names.h"

namespace shoal::net {

// What a rank publishes.
struct ControlAddress {
  Token token;
  uint64_t size = 0;
  std::array<uint64_t, 4> storage = {};  // A sockaddr_in or a sockaddr_in6.

  sockaddr* get() { return reinterpret_cast<sockaddr*>(storage.data()); }
};

struct ControlListener {
  // With no `interface`, on the address of this machine's host name or else on loopback, as Gloo.
  static absl::StatusOr<ControlListener> Open(const std::string& interface);

  UninheritedFd socket;
  ControlAddress address;
};

// A connected socket for each rank on another machine. `addresses` has an entry for every rank. An
// error of `check`, which is called while peers are late, ends the wait. `on_error` may replace
// any error, and runs before a connection closes.
absl::StatusOr<std::vector<UninheritedFd>> ShakeHands(
    ControlListener& listener, std::vector<ControlAddress> addresses, const Topology& topology,
    const RankNames& names, Duration timeout, absl::FunctionRef<absl::Status()> check,
    const std::function<absl::Status(absl::Status)>& on_error = nullptr);

}  // namespace shoal::net

#endif  // SHOAL_COLLECTIVES_NET_CONTROL_HANDSHAKE_H_
