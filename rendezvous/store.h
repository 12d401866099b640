#ifndef SHOAL_RENDEZVOUS_STORE_H_
#define SHOAL_RENDEZVOUS_STORE_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"

namespace shoal {

// The key-value store through which ranks first meet: all that joining a group needs of one. It
// may hold keys left by earlier runs. Keys and values are any bytes.
class Store {
 public:
  virtual ~Store() = default;

  // When this returns, every user of the store can see the value.
  virtual absl::Status Set(const std::string& key, const std::string& value) = 0;

  // The key's value, or nothing if it is not set. Does not wait for it.
  virtual absl::StatusOr<std::optional<std::string>> Find(const std::string& key) = 0;

  // The same, but DeadlineExceeded if the store has not answered after `timeout`. A store that can
  // block overrides these, or else it holds a join past the group's timeout.
  virtual absl::Status SetWithin(const std::string& key, const std::string& value,
                                 Duration /*timeout*/) {
    return Set(key, value);
  }
  virtual absl::StatusOr<std::optional<std::string>> FindWithin(const std::string& key,
                                                                Duration /*timeout*/) {
    return Find(key);
  }
};

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_STORE_H_
