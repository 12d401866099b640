// The one way in which ranks synchronise during a collective.
//
// Ranks go through numbered steps together. In a step, each fills its own slot, stores the step's
// number in it, waits until all others have done so, and reads theirs. Each rank has two slots,
// used by turns. A slot is safe to fill again two steps later without any acknowledgement: a peer
// publishes step n + 1 only when it has finished reading step n.

#ifndef SHOAL_COLLECTIVES_SHM_LOCKSTEP_H_
#define SHOAL_COLLECTIVES_SHM_LOCKSTEP_H_

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/group/failure_detector.h"
#include "collectives/group/group_context.h"
#include "collectives/group/group_segment.h"
#include "collectives/group/layout.h"

namespace shoal::shm {

// For one thread at a time.
class Lockstep {
 public:
  // A sleeping rank calls `check`, if there is one, every kWatchInterval. Its error fails the group
  // unless the step completes meanwhile.
  Lockstep(GroupContext& context, std::function<absl::Status()> check)
      : context_(context), segment_(context.detector().segment()), check_(std::move(check)) {}

  // What this rank will publish in the coming step. The head is private until then, and stays as
  // it is from step to step: peers poll its line, and would pull it away between two stores.
  Head& next_head() { return head_; }
  std::byte* next_data() const { return DataOf(segment_.rank(), step_ + 1); }
  Slot& next() const { return SlotOf(segment_.rank(), step_ + 1); }

  // What `rank` published in the last step. Valid until Advance is called again, but for data: a
  // rank must not read its own, and a peer's may be the same memory as next_data(). Data's
  // only reader may also store to it: see Tuning::claim_from_bytes.
  const Head& last_head(int rank) const {
    return rank == segment_.rank() ? head_ : last(rank).head;
  }
  const std::byte* last_data(int rank) const { return DataOf(rank, step_); }
  const Slot& last(int rank) const { return SlotOf(rank, step_); }

  // Publishes next(), and returns when all ranks have. An error has failed the group.
  absl::Status Advance(Duration timeout);

  // Says that no rank has put data in the last step, so that two ranks need not trade their areas.
  // All ranks must say so of the same steps, and last_data() is then invalid.
  void NoteStepHadNoData() { ++steps_without_data_; }

 private:
  Slot& SlotOf(int rank, uint64_t step) const {
    return segment_.At<Slot>(segment_.layout().SlotAt(rank, step));
  }

  // Two ranks have one data area each, and trade them at every step with data. Each then writes
  // lines that it has just read and so has in its own cache, which spares a second transfer of
  // every line.
  std::byte* DataOf(int rank, uint64_t step) const {
    if (segment_.size() != 2) return SlotOf(rank, step).data.data();
    return SlotOf(static_cast<int>((rank + step - steps_without_data_) % 2), 0).data.data();
  }

  // Acquire: pairs with the release that publishes a slot.
  bool Arrived(int rank) const { return last(rank).step.load(std::memory_order_acquire) >= step_; }

  // The first rank from `rank` on that has not arrived, or the group's size.
  int FirstLate(int rank) const {
    while (rank < segment_.size() && (rank == segment_.rank() || Arrived(rank))) ++rank;
    return rank;
  }

  absl::Status SleepUntilComplete(Duration timeout);
  void CountWait(int late, Duration waited);
  std::vector<int> LateRanks() const;  // As the group numbers them.
  absl::Status CheckPeers();

  GroupContext& context_;
  GroupSegment& segment_;
  const std::function<absl::Status()> check_;
  uint64_t step_ = 0;
  uint64_t steps_without_data_ = 0;
  Head head_ = {};
  int last_watched_ = segment_.rank();
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_LOCKSTEP_H_
