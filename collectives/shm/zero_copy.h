// Collectives that read the peers' shared buffers where they lie. `stats()` calls this route
// "in_place".
//
// Each rank publishes its extents with its signature. In a second step the ranks vote on whether
// all could map what they need, and two last ones hold each back until nobody reads its buffers.
// A rank still writes only its own output. Anything short of a unanimous vote means staging.

#ifndef SHOAL_COLLECTIVES_SHM_ZERO_COPY_H_
#define SHOAL_COLLECTIVES_SHM_ZERO_COPY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/group/group_segment.h"
#include "collectives/shm/lockstep.h"
#include "collectives/shm/reducer.h"
#include "collectives/shm/step_runner.h"
#include "collectives/shm/tuning.h"

namespace shoal::shm {

// For one thread at a time.
class ZeroCopy {
 public:
  ZeroCopy(GroupContext& context, Lockstep& lockstep, Reducer& reducer, const Tuning& tuning)
      : context_(context),
        segment_(context.detector().segment()),
        lockstep_(lockstep),
        reducer_(reducer),
        tuning_(tuning),
        views_(segment_.size()),
        inputs_(segment_.size()),
        outputs_(segment_.size()) {}

  // Before a call's first step: publishes this rank's extents, and returns its signature's flags.
  uint8_t Announce(const Call& call);

  // After the first step: fails, on all ranks alike, if one's output would damage what another
  // has passed. True if some have passed the same memory: see shoal::CheckOverlap.
  absl::StatusOr<bool> CheckOverlap(const Call& call);

  // After the first step. False, on all ranks alike, if the call must be staged after all.
  absl::StatusOr<bool> TryRun(const Call& call, int threads, bool all_threaded);

 private:
  struct Views {
    std::shared_ptr<const std::byte> input;
    std::shared_ptr<const std::byte> output;
  };

  uint8_t Publish(const Call& call);
  const Extents* Published(int rank) const;
  const Extent& Published(int rank, Extent Extents::* side) const;
  bool OneOutputForAll(const Call& call) const;
  bool AllReadable(const Call& call) const;
  bool MapPeers(const Call& call);
  bool WritesSpareInputs(const Call& call);
  absl::StatusOr<bool> Vote(bool yes, Duration timeout);
  const std::byte* Source(const Call& call, int sender) const;
  absl::Status AllReduce(const Call& call, const StepRunner& runner, size_t slice_bytes);
  void Take(const Call& call, const StepRunner& runner);

  GroupContext& context_;
  GroupSegment& segment_;
  Lockstep& lockstep_;
  Reducer& reducer_;
  const Tuning& tuning_;
  std::vector<Views> views_;   // Held only during a call.
  std::vector<Bytes> inputs_;  // Scratch, like the next.
  std::vector<Bytes> outputs_;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_ZERO_COPY_H_
