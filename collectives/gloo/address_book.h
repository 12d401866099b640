#ifndef SHOAL_COLLECTIVES_GLOO_ADDRESS_BOOK_H_
#define SHOAL_COLLECTIVES_GLOO_ADDRESS_BOOK_H_

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "rendezvous/store.h"

namespace shoal {

// Where the processes of one Network publish their addresses. Gloo uses it on the thread that
// connects, and keeps it for as long as it lives. The thread that joins the group passes its keys
// to and from the Store, which may be of no use to another. Thread-safe.
class AddressBook {
 public:
  explicit AddressBook(std::string interface) : interface_(std::move(interface)) {}

  // The network interface to use. Empty for Gloo's default.
  const std::string& interface() const { return interface_; }

  void Set(const std::string& key, const std::string& value);

  // Waits until some process has set the key. Fails once the book is closed.
  absl::StatusOr<std::string> Get(const std::string& key);

  // Writes what has been set under `prefix`, and reads what Get waits for. True if there was any.
  absl::StatusOr<bool> Synchronize(Store& store, const std::string& prefix, Duration timeout);
  void Close();

 private:
  const std::string interface_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> unwritten_;
  std::map<std::string, std::string> known_;
  std::optional<std::string> wanted_;
  bool closed_ = false;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GLOO_ADDRESS_BOOK_H_
