#include "collectives/shm/lockstep.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/group/backoff.h"
#include "collectives/group/long_wait.h"

namespace shoal::shm {
namespace {

// What a wait on the network may take beyond its timeout.
constexpr Duration kTimeToNameAMachine = std::chrono::milliseconds(1500);

}  // namespace

absl::Status Lockstep::Advance(Duration timeout) {
  Slot& slot = next();
  slot.head = head_;
  slot.step.store(step_ + 1, std::memory_order_release);
  ++step_;
  Backoff::NoteCpu(segment_);
  Backoff backoff(segment_, segment_.oversubscribed());
  int last = FirstLate(0);
  if (last < segment_.size()) context_.record().NoteWaitInStep(step_);
  for (int late = last; late < segment_.size(); late = FirstLate(late)) {
    last = late;
    if (!backoff.Pause(late)) [[unlikely]] {
      const absl::Status status = SleepUntilComplete(timeout);
      if (status.ok()) segment_.group().step_events[step_ % 2].Notify();
      CountWait(last, Clock::now() - backoff.began());
      return status;
    }
  }
  // Only a complete step is worth waking for, and the last rank to arrive always sees it complete.
  segment_.group().step_events[step_ % 2].Notify();
  if (backoff.waited() > Duration::zero()) CountWait(last, backoff.waited());
  return absl::OkStatus();
}

// The ranks before `late` had arrived when it was last seen to be late. Of the others, the one that
// came last found nobody late. Asking them costs a cache miss each, which a short wait isn't worth.
[[gnu::noinline]] void Lockstep::CountWait(int late, Duration waited) {
  CallRecord& record = context_.record();
  if (segment_.size() > 2 && waited > std::chrono::microseconds(segment_.size() + 10)) {
    for (int rank = late; rank < segment_.size(); ++rank) {
      if (record.WaitedInStep(rank, step_)) continue;
      late = rank;
      break;
    }
  }
  record.AddCollectiveWait(context_.topology().neighbours()[late], waited);
}

absl::Status Lockstep::SleepUntilComplete(Duration timeout) {
  EventCount& event = segment_.group().step_events[step_ % 2];
  Deadline deadline = Deadline::After(timeout);
  bool extended = false;
  Deadline next_check = Deadline::After(kWatchInterval);
  LongWait wait(context_);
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
      std::vector<int> late = LateRanks();
      if (late.empty()) continue;
      // Those ranks' own waits will time out, and name the machine.
      const auto held_up = [&](int rank) { return context_.record().HeldUpByAnotherMachine(rank); };
      if (!std::exchange(extended, true) && std::erase_if(late, held_up) > 0 && late.empty()) {
        deadline =
            Deadline::After(timeout + std::min<Duration>(kTimeToNameAMachine, kForever - timeout));
        continue;
      }
      return context_.Fail(TimeoutError(context_.names(), late, timeout, "take part"));
    }
    event.Wait(key, std::min(next_check, deadline).Remaining());
    if (next_check.Expired()) {
      if (const absl::Status status = CheckInterrupt(); !status.ok())
        return context_.FailHere(status);
      absence = CheckPeers();
      if (wait.is_long()) wait.NoteLateRanks(LateRanks());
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
  for (int i = 0; i < std::min(segment_.size(), GroupSegment::kRanksPerCheck); ++i) {
    last_watched_ = (last_watched_ + 1) % segment_.size();
    SHOAL_RETURN_IF_ERROR(context_.CheckPresence(context_.topology().neighbours()[last_watched_]));
  }
  return check_ ? check_() : absl::OkStatus();
}

}  // namespace shoal::shm
