#ifndef SHOAL_BASE_POLL_H_
#define SHOAL_BASE_POLL_H_

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/interrupt.h"
#include "base/status.h"

namespace shoal {

// Waits for what nothing will announce. Calls `done`, with pauses that grow to `longest_pause`,
// until it says true or fails. False once `deadline` has passed, and Cancelled by an interrupt.
inline absl::StatusOr<bool> PollUntil(Deadline deadline,
                                      absl::FunctionRef<absl::StatusOr<bool>()> done,
                                      Duration longest_pause = kWatchInterval) {
  for (Duration pause = std::chrono::microseconds(20);; pause += pause / 2) {
    const bool expired = deadline.Expired();  // First, so that `done` always has the last word.
    SHOAL_ASSIGN_OR_RETURN(const bool finished, done());
    if (finished || expired) return finished;
    SHOAL_RETURN_IF_ERROR(CheckInterrupt());
    pause = std::min(pause, longest_pause);
    std::this_thread::sleep_for(std::min(pause, deadline.Remaining()));
  }
}

}  // namespace shoal

#endif  // SHOAL_BASE_POLL_H_
