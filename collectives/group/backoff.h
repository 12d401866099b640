#ifndef SHOAL_COLLECTIVES_GROUP_BACKOFF_H_
#define SHOAL_COLLECTIVES_GROUP_BACKOFF_H_

#include <sched.h>

#include <algorithm>
#include <chrono>

#include "base/deadline.h"
#include "base/event_count.h"
#include "base/thread.h"
#include "collectives/group/group_segment.h"

namespace shoal::shm {

// Paces a polling loop, and says when to stop polling and sleep.
class Backoff {
 public:
  // With `yields`, every pause gives the core away.
  Backoff(const GroupSegment& segment, bool yields) : segment_(segment), yields_(yields) {}

  // Lets a moment pass while waiting for `peer` (or for anyone, if negative). False once the
  // caller should sleep instead.
  bool Pause(int peer) {
    if (yields_) {
      if (give_up_ == Clock::time_point()) Spent();  // The first yield may be the whole wait.
      sched_yield();
      return !Spent();
    }
    if (++polls_ < kEagerPolls) return true;
    if (polls_ % kPollsPerClockRead != 0) {
      Relax();
      return true;
    }
    // Spinning on the core that the peer needs would only delay it. So would spinning, from a
    // background thread, on the core that this process's own computation needs.
    const int cpu = NoteCpu(segment_);
    if (OnBackgroundThread() ||
        (peer >= 0 && segment_.header(peer).cpu.load(std::memory_order_relaxed) == cpu)) {
      sched_yield();
    }
    return !Spent();
  }

  // Whether the next Pause may give the core away, which the caller must not do under a lock.
  bool may_yield() const { return yields_ || polls_ + 1 >= kEagerPolls; }

  // When the wait began, and how long it had lasted at the last look at the clock. The first look
  // comes after about a microsecond, and until then the wait counts as none.
  Clock::time_point began() const { return began_; }
  Duration waited() const { return give_up_ == Clock::time_point() ? Duration() : now_ - began_; }

  // Whether it goes on only because this thread has woken a peer.
  bool in_overtime() const { return waited() > kPatience; }

  // Starts afresh, after progress.
  void Reset() { give_up_ = {}; }

  // Publishes, and returns, the CPU that this rank is on. No system call.
  static int NoteCpu(const GroupSegment& segment) {
    const int cpu = sched_getcpu();
    std::atomic<int32_t>& published = segment.header(segment.rank()).cpu;
    if (published.load(std::memory_order_relaxed) != cpu) {
      published.store(cpu, std::memory_order_relaxed);
    }
    return cpu;
  }

 private:
  // A peer that keeps up answers within a few pauses, so the first polls go without.
  static constexpr int kEagerPolls = 64;

  // About 1 µs between readings of the clock.
  static constexpr int kPollsPerClockRead = 32;

  // Several times what it usually takes to wake a sleeper.
  static constexpr Duration kPatience = std::chrono::microseconds(250);

  // In a virtual machine on a busy host, it can take this long. A rank that has woken its peer must
  // not fall asleep before that arrives, or the two would wake each other at every step.
  static constexpr Duration kSlowestWake = std::chrono::milliseconds(4);

  static void Relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  bool Spent() {
    now_ = Clock::now();
    if (give_up_ == Clock::time_point()) {
      began_ = now_;
      give_up_ = now_ + kPatience;
      if (!yields_ && !OnBackgroundThread()) {
        give_up_ = std::max(give_up_, EventCount::LastWakeByThisThread() + kSlowestWake);
      }
    }
    return now_ >= give_up_;
  }

  const GroupSegment& segment_;
  const bool yields_;
  unsigned polls_ = 0;
  Clock::time_point began_;
  Clock::time_point give_up_;
  Clock::time_point now_;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_GROUP_BACKOFF_H_
