#ifndef SHOAL_COLLECTIVES_GLOO_ADDRESS_BOOK_H_
#define SHOAL_COLLECTIVES_GLOO_ADDRESS_BOOK_H_

#include <mutex>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "rendezvous/store.h"

namespace shoal {

// Where the processes of one Network publish their addresses: a corner of a Store that holds no
// stale key. Gloo keeps it for as long as it lives, so it can be cut loose from the store.
// Thread-safe.
class AddressBook {
 public:
  // `store` must live until Close. `timeout` bounds each Get.
  AddressBook(Store& store, std::string prefix, Duration timeout)
      : store_(&store), prefix_(std::move(prefix)), timeout_(timeout) {}

  absl::Status Set(const std::string& key, const std::string& value);

  // Waits until the key is set, or some process has given up.
  absl::StatusOr<std::string> Get(const std::string& key);

  // Ends the other processes' waits with `cause`.
  void GiveUp(const absl::Status& cause);

  // The first error of a Get. Gloo passes on only its text.
  absl::Status failure();

  // From now on, Set and Get fail.
  void Close();

 private:
  absl::StatusOr<std::optional<std::string>> Find(const std::string& key);
  absl::StatusOr<std::string> Poll(const std::string& key);

  std::mutex mutex_;
  Store* store_;
  const std::string prefix_;
  const Duration timeout_;
  absl::Status failure_;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GLOO_ADDRESS_BOOK_H_
