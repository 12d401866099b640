// Who is present in a group, and how its first failure reaches every rank.
//
// Within a machine, both lie in the group's shared memory. Between machines, each rank sends every
// other one goodbye over their control connection: the group's failure as soon as it knows of one,
// or else that it is leaving in good order. A connection that closes with no goodbye is a death. So
// a rank that exits because of a failure is never taken for its cause.

#ifndef SHOAL_COLLECTIVES_GROUP_FAILURE_DETECTOR_H_
#define SHOAL_COLLECTIVES_GROUP_FAILURE_DETECTOR_H_

#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "collectives/group/group_segment.h"
#include "collectives/net/control_connections.h"
#include "collectives/topology.h"

namespace shoal {

enum class Presence : uint8_t { kHere, kLeft, kDead };

// Thread-safe.
class FailureDetector {
 public:
  // `topology` must outlive this. `control` is null in a group on one machine.
  FailureDetector(const Topology& topology, std::unique_ptr<shm::GroupSegment> segment,
                  std::unique_ptr<net::ControlConnections> control)
      : topology_(topology), segment_(std::move(segment)), control_(std::move(control)) {}

  absl::Status Start();

  // Tells the peers that this rank goes in good order, having begun `calls` collectives.
  void Leave(uint64_t calls);

  shm::GroupSegment& segment() const { return *segment_; }
  net::ControlConnections& control() const { return *control_; }

  // Makes `cause` the group's failure unless it has one, tells all ranks, and returns the first.
  absl::Status Fail(const absl::Status& cause);

  // The group's first failure, or OK.
  absl::Status failure();

  // What a rank published before it went is visible after this says so. For a rank of this machine
  // it costs a system call.
  Presence PresenceOf(int rank) const;

  // How many collectives a rank of another machine had begun when it left. 0 for any other rank.
  uint64_t CallsOf(int rank) const;

 private:
  const Topology& topology_;
  const std::unique_ptr<shm::GroupSegment> segment_;
  std::mutex mutex_;  // Lets one thread at a time write this rank's failure.
  const std::unique_ptr<net::ControlConnections> control_;  // Last: its thread uses the above.
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GROUP_FAILURE_DETECTOR_H_
