#include "collectives/shm/lockstep.h"

#include <algorithm>
#include <vector>

#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/shm/backoff.h"

namespace shoal::shm {
namespace {

// Bounds the system calls of one look. Sleepers start from different ranks and go round.
constexpr int kRanksPerLook = 16;

}  // namespace

absl::Status Lockstep::Advance(Duration timeout) {
  Slot& slot = next();
  slot.head = head_;
  slot.step.store(step_ + 1, std::memory_order_release);
  ++step_;
  Backoff::NoteCpu(arena_);
  Backoff backoff(arena_);
  for (int late = FirstLate(0); late < arena_.size(); late = FirstLate(late)) {
    if (!backoff.Pause(late)) [[unlikely]] {
      SHOAL_RETURN_IF_ERROR(SleepUntilComplete(timeout));
    }
  }
  // Only a complete step is worth waking for, and the last rank to arrive always sees it complete.
  arena_.group().step_bells[step_ % 2].Ring();
  return absl::OkStatus();
}

absl::Status Lockstep::SleepUntilComplete(Duration timeout) {
  Bell& bell = arena_.group().step_bells[step_ % 2];
  const Deadline deadline = Deadline::After(timeout);
  Deadline next_look = Deadline::After(kWatchInterval);
  std::optional<int> absent;
  while (true) {
    const bool expired = deadline.Expired();
    const uint32_t ticket = bell.Arm();
    // Before any cause of failure is acted on: a rank may complete this step and then exit or
    // abort, which is no reason to fail it here.
    absl::Status failure = arena_.failure();
    if (FirstLate(0) == arena_.size()) return absl::OkStatus();
    if (!failure.ok()) return failure;
    // No rank finishes a step that is incomplete, so one that is gone went in mid-call.
    if (absent) return arena_.Fail(arena_.AbsenceError(*absent));
    if (expired) {
      std::vector<int> late;
      for (int rank = FirstLate(0); rank < arena_.size(); rank = FirstLate(rank + 1)) {
        late.push_back(rank);
      }
      if (late.empty()) continue;
      return arena_.Fail(arena_.TimeoutError(timeout, arena_.names().List(late), "take part"));
    }
    bell.Sleep(ticket, std::min(next_look, deadline).Remaining());
    if (next_look.Expired()) {
      if (const absl::Status status = CheckInterrupt(); !status.ok()) {
        return arena_.Fail(Annotate(arena_.names()[arena_.rank()], status));
      }
      absent = FindAbsentRank();
      next_look = Deadline::After(kWatchInterval);
    }
  }
}

std::optional<int> Lockstep::FindAbsentRank() {
  for (int i = 0; i < std::min(arena_.size(), kRanksPerLook); ++i) {
    last_watched_ = (last_watched_ + 1) % arena_.size();
    if (arena_.PresenceOf(last_watched_) != Arena::Presence::kHere) return last_watched_;
  }
  return std::nullopt;
}

}  // namespace shoal::shm
