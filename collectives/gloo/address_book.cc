#include "collectives/gloo/address_book.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/interrupt.h"
#include "base/status.h"

namespace shoal {
namespace {

constexpr const char* kGivenUpKey = "given up";

absl::Status ClosedError() { return absl::FailedPreconditionError("the group has formed already"); }

}  // namespace

absl::Status AddressBook::Set(const std::string& key, const std::string& value) {
  const std::lock_guard lock(mutex_);
  return store_ == nullptr ? ClosedError() : store_->Set(prefix_ + key, value);
}

absl::StatusOr<std::optional<std::string>> AddressBook::Find(const std::string& key) {
  const std::lock_guard lock(mutex_);
  if (store_ == nullptr) return ClosedError();
  return store_->Find(prefix_ + key);
}

absl::StatusOr<std::string> AddressBook::Get(const std::string& key) {
  absl::StatusOr<std::string> value = Poll(key);
  const std::lock_guard lock(mutex_);
  failure_.Update(value.status());
  return value;
}

absl::StatusOr<std::string> AddressBook::Poll(const std::string& key) {
  const Deadline deadline = Deadline::After(timeout_);
  for (Duration gap = std::chrono::microseconds(100);; gap = std::min(2 * gap, kWatchInterval)) {
    SHOAL_ASSIGN_OR_RETURN(std::optional<std::string> value, Find(key));
    if (value) return *std::move(value);
    SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> cause, Find(kGivenUpKey));
    if (cause) return absl::AbortedError(*cause);
    if (deadline.Expired()) {
      return absl::DeadlineExceededError("timed out after " + FormatDuration(timeout_) +
                                         " waiting for a peer's address");
    }
    SHOAL_RETURN_IF_ERROR(CheckInterrupt());
    std::this_thread::sleep_for(gap);
  }
}

void AddressBook::GiveUp(const absl::Status& cause) {
  Set(kGivenUpKey, std::string(cause.message())).IgnoreError();
}

absl::Status AddressBook::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void AddressBook::Close() {
  const std::lock_guard lock(mutex_);
  store_ = nullptr;
}

}  // namespace shoal
