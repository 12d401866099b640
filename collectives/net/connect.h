#ifndef SHOAL_COLLECTIVES_NET_CONNECT_H_
#define SHOAL_COLLECTIVES_NET_CONNECT_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "collectives/gloo/network.h"
#include "collectives/net/control_connections.h"
#include "collectives/topology.h"
#include "rendezvous/rendezvous.h"
#include "rendezvous/store.h"

namespace shoal::net {

// Connects a rank to those on other machines, in two steps that all ranks take: first its control
// connections, so that a failure or a death is heard of during the second, in which Gloo connects.
class Connector {
 public:
  // All must outlive this.
  Connector(Store& store, Rendezvous& rendezvous, const Topology& topology);

  // Takes a round of the rendezvous.
  absl::StatusOr<std::unique_ptr<ControlConnections>> ConnectControl();

  // One network over every interface in GLOO_SOCKET_IFNAME. Nothing can interrupt Gloo while it
  // connects, so it does that on another thread, which an error of `check` leaves behind.
  absl::StatusOr<std::unique_ptr<Network>> ConnectNetwork(NetworkFactory connect,
                                                          absl::FunctionRef<absl::Status()> check);

  // The error of a rank that has given up in the first step, and so has said no goodbye. Or OK.
  absl::Status PeersError();

 private:
  absl::StatusOr<std::unique_ptr<Network>> ConnectInterface(
      NetworkFactory connect, size_t index, absl::FunctionRef<absl::Status()> check);

  Store& store_;
  Rendezvous& rendezvous_;
  const Topology& topology_;
  const std::string prefix_;
  const Duration timeout_;
  std::vector<std::string> interfaces_;  // One empty name stands for Gloo's default.
};

}  // namespace shoal::net

#endif  // SHOAL_COLLECTIVES_NET_CONNECT_H_
