#ifndef SHOAL_BASE_DEADLINE_H_
#define SHOAL_BASE_DEADLINE_H_

#include <algorithm>
#include <chrono>
#include <string>

#include "absl/time/time.h"

namespace shoal {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

// A timeout that never ends.
inline constexpr Duration kForever = Duration::max();

// A timeout of torch's. One of over 292 years, which Duration can't hold, is for ever. So is one
// that far below zero: torch's bindings overflow on `timedelta.max`, and hand over such a value.
constexpr Duration ToDuration(std::chrono::milliseconds timeout) {
  constexpr auto kLongest = std::chrono::floor<std::chrono::milliseconds>(kForever);
  return -kLongest < timeout && timeout < kLongest ? timeout : kForever;
}

// A point on the monotonic clock after which a wait gives up.
class Deadline {
 public:
  static Deadline Never() { return Deadline(Clock::time_point::max()); }

  // Saturates, so any timeout is safe to pass.
  static Deadline After(Duration timeout) {
    const Clock::time_point now = Clock::now();
    return timeout >= Clock::time_point::max() - now
               ? Never()
               : Deadline(now + std::max(timeout, Duration::zero()));
  }

  bool Expired() const { return Clock::now() >= when_; }
  Duration Remaining() const { return std::max<Duration>(when_ - Clock::now(), Duration::zero()); }

  auto operator<=>(const Deadline&) const = default;

 private:
  explicit Deadline(Clock::time_point when) : when_(when) {}

  Clock::time_point when_;
};

// "1.5s", "30m".
inline std::string FormatDuration(Duration duration) {
  return absl::FormatDuration(absl::FromChrono(duration));
}

}  // namespace shoal

#endif  // SHOAL_BASE_DEADLINE_H_
