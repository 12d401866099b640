#include "base/interrupt.h"

#include <atomic>

namespace shoal {
namespace {

constinit std::atomic<bool (*)()> installed_check{nullptr};
constinit std::atomic<int> checks_in_process{0};
constinit thread_local int checks_in_progress = 0;

}  // namespace

void SetInterruptCheck(bool (*interrupted)()) { installed_check.store(interrupted); }

absl::Status CheckInterrupt() {
  bool (*const interrupted)() = installed_check.load();
  if (interrupted == nullptr) return absl::OkStatus();
  ++checks_in_progress;
  ++checks_in_process;
  const bool give_up = interrupted();
  --checks_in_process;
  --checks_in_progress;
  return give_up ? absl::CancelledError("interrupted") : absl::OkStatus();
}

bool InInterruptCheck() { return checks_in_progress > 0; }

bool AnyInInterruptCheck() { return checks_in_process.load() > 0; }

}  // namespace shoal
