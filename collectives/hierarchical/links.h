#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_LINKS_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_LINKS_H_

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/collective.h"
#include "collectives/communicator.h"
#include "collectives/gloo/network.h"
#include "collectives/hierarchical/parcel.h"
#include "collectives/hierarchical/topology.h"
#include "collectives/hierarchical/watch.h"

namespace shoal::hierarchical {

// The ways in which a collective reaches other ranks: its neighbours through shared memory, and
// from a leader, the other leaders. Every error has failed the group. For one thread at a time.
//
// A rank often waits for one that is waiting in turn. The timeouts are staggered so that the rank
// nearest to the late one gives up first, and names it.
class Links {
 public:
  // All must outlive this. `local` is null only if every rank is alone on its machine.
  Links(const Topology& topology, Watch& watch, Communicator* local)
      : topology_(topology), watch_(watch), local_(local) {}

  const Topology& topology() const { return topology_; }

  // The leaders' network, in which a peer is a machine. Its parcels may lie in the caller's
  // memory, so after a failure they are destroyed, and it is closed.
  void Connect(std::unique_ptr<Network> leaders) { leaders_ = std::move(leaders); }
  void Disconnect() { watch_.Retire(std::move(leaders_)); }

  void set_timeout(Duration timeout) { timeout_ = std::max(timeout, Duration::zero()); }

  // Runs `collective` among this machine's ranks, numbered from the leader's 0. `awaited` says
  // whether this rank may be waiting for one that waits on the network.
  absl::Status Locally(const Collective& collective, bool awaited);
  absl::Status Locally(const Collective& collective) {
    return Locally(collective, !topology_.leads());
  }

  Parcel Send(int machine, Tag tag, Bytes data) {
    return Parcel::Send(*leaders_, machine, tag, data);
  }
  Parcel Receive(int machine, Tag tag, Bytes data) {
    return Parcel::Receive(*leaders_, machine, tag, data);
  }

  // Waits for parcels whose peers are machines, or ranks, and empties the list if all end well.
  absl::Status AwaitMachines(std::vector<Parcel>& parcels) { return Await(parcels, true); }
  absl::Status AwaitRanks(std::vector<Parcel>& parcels) { return Await(parcels, false); }

 private:
  absl::Status Await(std::vector<Parcel>& parcels, bool machines);

  const Topology& topology_;
  Watch& watch_;
  Communicator* const local_;
  std::unique_ptr<Network> leaders_;
  Duration timeout_ = kForever;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_LINKS_H_
