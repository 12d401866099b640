#include "base/event_count.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace shoal {
namespace {

thread_local Clock::time_point last_wake;

}  // namespace

Clock::time_point EventCount::LastWakeByThisThread() { return last_wake; }

bool EventCount::Wake() {
  // Clears the armed bit and carries into the count, so no earlier key matches the word again.
  uint32_t word = word_.load(std::memory_order_relaxed);
  while (!word_.compare_exchange_weak(word, (word | kArmed) + 1, std::memory_order_seq_cst)) {
  }
  return syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0) > 0;
}

void EventCount::WakeArmed() {
  if (Wake()) last_wake = Clock::now();
}

void EventCount::Wait(uint32_t key, Duration limit) {
  const timespec timeout = absl::ToTimespec(absl::FromChrono(limit));
  syscall(SYS_futex, &word_, FUTEX_WAIT, key, limit == kForever ? nullptr : &timeout, nullptr, 0);
}

}  // namespace shoal
