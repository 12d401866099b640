#include "base/interrupt.h"

#include <atomic>

namespace shoal {
namespace {

constinit std::atomic<bool (*)()> installed_check{nullptr};

}  // namespace

void SetInterruptCheck(bool (*interrupted)()) { installed_check.store(interrupted); }

absl::Status CheckInterrupt() {
  bool (*const interrupted)() = installed_check.load();
  if (interrupted != nullptr && interrupted()) return absl::CancelledError("interrupted");
  return absl::OkStatus();
}

}  // namespace shoal
