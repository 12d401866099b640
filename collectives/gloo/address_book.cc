#include "collectives/gloo/address_book.h"

#include "base/status.h"

namespace shoal {

void AddressBook::Set(const std::string& key, const std::string& value) {
  const std::lock_guard lock(mutex_);
  unwritten_[key] = value;
}

absl::StatusOr<std::string> AddressBook::Get(const std::string& key) {
  std::unique_lock lock(mutex_);
  while (!known_.contains(key)) {
    if (closed_) return absl::AbortedError("the rank has stopped joining the group");
    wanted_ = key;
    changed_.wait(lock);
  }
  return known_[key];
}

absl::StatusOr<bool> AddressBook::Synchronize(Store& store, const std::string& prefix,
                                              Duration timeout) {
  std::unique_lock lock(mutex_);
  const std::map<std::string, std::string> unwritten = std::exchange(unwritten_, {});
  const std::optional<std::string> wanted = wanted_;
  lock.unlock();
  for (const auto& [key, value] : unwritten) {
    SHOAL_RETURN_IF_ERROR(store.SetWithin(prefix + key, value, timeout));
  }
  if (!wanted) return !unwritten.empty();
  SHOAL_ASSIGN_OR_RETURN(std::optional<std::string> value,
                         store.FindWithin(prefix + *wanted, timeout));
  if (!value) return !unwritten.empty();
  lock.lock();
  known_[*wanted] = *std::move(value);
  wanted_.reset();
  changed_.notify_all();
  return true;
}

void AddressBook::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

}  // namespace shoal
