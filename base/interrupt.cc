#include "base/interrupt.h"

#include <atomic>

namespace shoal {
namespace {

constinit std::atomic<bool (*)()> installed_check{nullptr};
constinit thread_local int checks_in_progress = 0;

}  // namespace

void SetInterruptCheck(bool (*interrupted)()) { installed_check.store(interrupted); }

absl::Status CheckInterrupt() {
  bool (*const interrupted)() = installed_check.load();
  if (interrupted == nullptr) return absl::OkStatus();
  ++checks_in_progress;
  const bool give_up = interrupted();
  --checks_in_progress;
  return give_up ? absl::CancelledError("interrupted") : absl::OkStatus();
}

bool InInterruptCheck() { return checks_in_progress > 0; }

}  // namespace shoal
