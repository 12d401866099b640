// Torch's timeouts as Shoal's, and back.

#ifndef SHOAL_BACKEND_TORCH_TIMEOUTS_H_
#define SHOAL_BACKEND_TORCH_TIMEOUTS_H_

#include <algorithm>
#include <chrono>
#include <optional>

#include "base/deadline.h"

namespace shoal::torch_adapter {

// The timeout of one call or wait. Torch passes 0 or -1 for none.
inline std::optional<Duration> TimeoutIfSet(std::chrono::milliseconds timeout) {
  const Duration duration = ToDuration(timeout);
  return duration > Duration::zero() ? std::optional(duration) : std::nullopt;
}

// The same timeout, but short enough for torch to add to the time of day.
inline std::chrono::milliseconds SafeForTorch(std::chrono::milliseconds timeout) {
  return std::chrono::floor<std::chrono::milliseconds>(
      std::min<Duration>(ToDuration(timeout), std::chrono::years(100)));
}

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_TIMEOUTS_H_
