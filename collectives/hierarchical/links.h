#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_LINKS_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_LINKS_H_

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/collective.h"
#include "collectives/communicator.h"
#include "collectives/gloo/network.h"
#include "collectives/group/group_context.h"
#include "collectives/net/request.h"
#include "collectives/shm/tuning.h"
#include "collectives/topology.h"

namespace shoal::hierarchical {

using net::Request;
using net::Tag;

// The ways in which a collective reaches other ranks: its neighbours through shared memory, and
// the rest through the network. Every error has failed the group. For one thread at a time.
//
// A rank often waits for one that is waiting in turn. The timeouts are staggered so that the rank
// nearest to the late one gives up first, and names it.
class Links {
 public:
  // `network` is null only if the group has one rank.
  Links(GroupContext& context, std::shared_ptr<Network> network, const shm::Tuning& tuning);

  GroupContext& context() const { return context_; }
  const Topology& topology() const { return topology_; }
  Network& network() const { return *network_; }

  std::shared_ptr<Network> TakeNetwork() { return std::move(network_); }

  // Brackets the part of a collective that can't end unless every rank has begun that collective.
  // A rank that is gone fails the group only then, or by a wait for it: otherwise it may have
  // finished all that was asked of it.
  void BeginNeedingAll() { needs_all_ = Grace(); }
  void EndNeedingAll() { needs_all_.reset(); }

  void set_timeout(Duration timeout) { timeout_ = std::max(timeout, Duration::zero()); }

  // Runs `collective` among this machine's ranks, numbered from the leader's 0. `awaited` says
  // whether this rank may be waiting for one that waits on the network.
  absl::Status Locally(const Collective& collective, bool awaited);
  absl::Status Locally(const Collective& collective) {
    return Locally(collective, !topology_.leads());
  }

  // To and from a machine's leader.
  Request Send(int machine, Tag tag, Bytes data) {
    return Request::Send(*network_, topology_.ranks(machine)[0], tag, data);
  }
  Request Receive(int machine, Tag tag, Bytes data) {
    return Request::Receive(*network_, topology_.ranks(machine)[0], tag, data);
  }

  // Waits for requests whose peers stand for their machines, or for themselves, and empties the
  // list if all end well.
  absl::Status AwaitMachines(std::vector<Request>& requests) {
    return Await(requests, true, std::identity());
  }
  absl::Status AwaitRanks(std::vector<Request>& requests) {
    return Await(requests, false, std::identity());
  }

  // As AwaitMachines, but the wait is counted for `held_up_by(peer)`, which is called only if all
  // end well.
  absl::Status AwaitMachines(std::vector<Request>& requests,
                             absl::FunctionRef<int(int)> held_up_by) {
    return Await(requests, true, held_up_by);
  }

 private:
  // The time that what a rank sent before it died may take to arrive. It stands still while this
  // process is stopped, or busy with a signal handler.
  class Grace {
   public:
    bool Spent();

   private:
    std::optional<Clock::time_point> last_check_;
    Duration spent_ = {};
  };

  absl::Status Await(std::vector<Request>& requests, bool machines,
                     absl::FunctionRef<int(int)> held_up_by);
  absl::Status CheckAllIfNeeded(bool neighbours_too);

  GroupContext& context_;
  const Topology& topology_;
  const std::unique_ptr<Communicator> local_;
  std::shared_ptr<Network> network_;
  std::optional<Grace> needs_all_;
  Duration timeout_ = kForever;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_LINKS_H_
