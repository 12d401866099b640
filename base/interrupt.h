// How a blocked call notices Ctrl-C without knowing who handles signals.

#ifndef SHOAL_BASE_INTERRUPT_H_
#define SHOAL_BASE_INTERRUPT_H_

#include <chrono>

#include "absl/status/status.h"
#include "base/deadline.h"

namespace shoal {

// No wait sleeps longer than this before it looks for an interrupt, an abort or a dead peer. At
// 100 looks a second a waiting rank uses well under 1% of a core.
inline constexpr Duration kWatchInterval = std::chrono::milliseconds(10);

// Installs the process's check, which says whether the calling thread should give up its wait.
// It is called from any waiting thread, with none of Shoal's locks held.
void SetInterruptCheck(bool (*interrupted)());

// Cancelled if the installed check says so. Every wait calls this between its sleeps.
absl::Status CheckInterrupt();

// Whether the caller is a signal handler that the check has run, with a wait suspended below it.
bool InInterruptCheck();

}  // namespace shoal

#endif  // SHOAL_BASE_INTERRUPT_H_
