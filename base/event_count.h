#ifndef SHOAL_BASE_EVENT_COUNT_H_
#define SHOAL_BASE_EVENT_COUNT_H_

#include <atomic>
#include <cstdint>

#include "base/deadline.h"

namespace shoal {

// Lets threads of any process sleep until a condition in shared memory may have changed, at no
// system call for the side that changes it while nobody sleeps. Zeroed memory is a valid
// EventCount.
//
//   sleeper: key = PrepareWait(); if (!condition) Wait(key, limit);
//   waker:   make the condition true; Notify();
//
// PrepareWait and Notify each put a full fence between their side's store and its load, so either
// the sleeper sees the condition or the waker sees the armed bit. No count of sleepers is kept, so
// a process that dies asleep leaves nothing to repair.
class EventCount {
 public:
  uint32_t PrepareWait() {
    const uint32_t key = word_.fetch_or(kArmed, std::memory_order_relaxed) | kArmed;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return key;
  }

  // A key for a sleep that only WakeAll ends, unless someone arms it meanwhile.
  uint32_t Peek() const { return word_.load(std::memory_order_seq_cst); }

  // Spares wakers the system call while the caller polls on the sleepers' behalf. It must call
  // PrepareWait and look at the condition again when it stops.
  void Disarm() {
    if (armed()) word_.fetch_and(~kArmed, std::memory_order_relaxed);
  }

  void Notify() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (armed()) [[unlikely]] {
      WakeArmed();
    }
  }

  // Wakes every sleeper, armed or not.
  void WakeAll() { Wake(); }

  // When this thread last woke a sleeper by Notify, through any EventCount.
  static Clock::time_point LastWakeByThisThread();

  // Returns when woken, after `limit`, or for no reason.
  void Wait(uint32_t key, Duration limit);

 private:
  static constexpr uint32_t kArmed = 1;

  bool Wake();  // True if there was a sleeper.
  void WakeArmed();

  bool armed() const { return (word_.load(std::memory_order_relaxed) & kArmed) != 0; }

  // The armed bit, under a count of wake-ups. The futex word.
  std::atomic<uint32_t> word_{0};
};

static_assert(sizeof(EventCount) == 4 && std::atomic<uint32_t>::is_always_lock_free);

}  // namespace shoal

#endif  // SHOAL_BASE_EVENT_COUNT_H_
