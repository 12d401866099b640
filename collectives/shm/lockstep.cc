#include "collectives/shm/lockstep.h"

#include <algorithm>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/group/backoff.h"

namespace shoal::shm {
namespace {

// Bounds the system calls of one check. Sleepers start from different ranks and go round.
constexpr int kRanksPerCheck = 16;

}  // namespace

absl::Status Lockstep::Advance(Duration timeout) {
  Slot& slot = next();
  slot.head = head_;
  slot.step.store(step_ + 1, std::memory_order_release);
  ++step_;
  Backoff::NoteCpu(segment_);
  Backoff backoff(segment_, segment_.oversubscribed());
  for (int late = FirstLate(0); late < segment_.size(); late = FirstLate(late)) {
    if (!backoff.Pause(late)) [[unlikely]] {
      SHOAL_RETURN_IF_ERROR(SleepUntilComplete(timeout));
    }
  }
  // Only a complete step is worth waking for, and the last rank to arrive always sees it complete.
  segment_.group().step_events[step_ % 2].Notify();
  return absl::OkStatus();
}

absl::Status Lockstep::SleepUntilComplete(Duration timeout) {
  EventCount& event = segment_.group().step_events[step_ % 2];
  const Deadline deadline = Deadline::After(timeout);
  Deadline next_check = Deadline::After(kWatchInterval);
  const Deadline long_wait = Deadline::After(100 * kWatchInterval);
  const absl::Cleanup forget = [this] { context_.NoteLateRanks({}); };
  absl::Status absence;
  while (true) {
    const bool expired = deadline.Expired();
    const uint32_t key = event.PrepareWait();
    // Before any cause of failure is acted on: a rank may complete this step and then exit or
    // abort, which is no reason to fail it here.
    const bool failed = segment_.failed();
    if (FirstLate(0) == segment_.size()) return absl::OkStatus();
    if (failed) return context_.failure();
    // No rank finishes a step that is incomplete, so one that is gone went in mid-call.
    if (!absence.ok()) return context_.Fail(absence);
    if (expired) {
      const std::vector<int> late = LateRanks();
      if (late.empty()) continue;
      return context_.Fail(TimeoutError(context_.names(), late, timeout, "take part"));
    }
    event.Wait(key, std::min(next_check, deadline).Remaining());
    if (next_check.Expired()) {
      if (const absl::Status status = CheckInterrupt(); !status.ok())
        return context_.FailHere(status);
      absence = CheckPeers();
      // So as to allocate nothing for a rank that was only descheduled.
      if (long_wait.Expired()) context_.NoteLateRanks(LateRanks());
      next_check = Deadline::After(kWatchInterval);
    }
  }
}

std::vector<int> Lockstep::LateRanks() const {
  std::vector<int> late;
  for (int rank = FirstLate(0); rank < segment_.size(); rank = FirstLate(rank + 1)) {
    late.push_back(context_.topology().neighbours()[rank]);
  }
  return late;
}

absl::Status Lockstep::CheckPeers() {
  for (int i = 0; i < std::min(segment_.size(), kRanksPerCheck); ++i) {
    last_watched_ = (last_watched_ + 1) % segment_.size();
    SHOAL_RETURN_IF_ERROR(context_.CheckPresence(context_.topology().neighbours()[last_watched_]));
  }
  return check_ ? check_() : absl::OkStatus();
}

}  // namespace shoal::shm
