#ifndef SHOAL_RENDEZVOUS_FILE_STORE_H_
#define SHOAL_RENDEZVOUS_FILE_STORE_H_

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "rendezvous/store.h"

namespace shoal {

class StoreSession;

// A store in one file, for the processes that can reach it. See docs/file-store.md.
//
// Thread-safe, and a waiting thread holds up no other. A forked child may go on using it. A change
// is atomic, and every user can see it once the call returns. Every error names the path.
class FileStore final : public Store {
 public:
  // Anything longer is refused with InvalidArgument.
  static constexpr size_t kMaxKeyBytes = size_t{64} << 10;
  static constexpr size_t kMaxValueBytes = size_t{64} << 20;

  // Opens the file, creating it if it is missing and emptying it if a killed job left it. Anything
  // at `path` but a store or an empty file is an error, and is left as it was.
  //
  // The file stays until `world_size` users have opened it and none has it open. A user that
  // passes zero or less, for unknown, is not counted. A call gives up after `lock_timeout` if
  // another user is stopped in the middle of a change.
  static absl::StatusOr<std::unique_ptr<FileStore>> Open(
      const std::string& path, int world_size, Duration lock_timeout = std::chrono::seconds(30));

  FileStore(const FileStore&) = delete;
  FileStore& operator=(const FileStore&) = delete;
  ~FileStore() override;

  absl::Status Set(const std::string& key, const std::string& value) override;
  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override;
  absl::Status SetWithin(const std::string& key, const std::string& value,
                         Duration timeout) override;
  absl::StatusOr<std::optional<std::string>> FindWithin(const std::string& key,
                                                        Duration timeout) override;

  // Waits until the key is set, or until all the keys are set at once. DeadlineExceeded names those
  // that are missing.
  absl::StatusOr<std::string> Get(const std::string& key, Deadline deadline);
  absl::Status Wait(const std::vector<std::string>& keys, Deadline deadline);

  // Adds to a value kept as decimal text, and returns the sum. A missing key counts as zero.
  absl::StatusOr<int64_t> Add(const std::string& key, int64_t amount);

  // Sets the key if its value is `expected`, or if it is missing and `expected` is empty. Returns
  // the value that it then has; or `expected` if it is still missing, as torch's stores do.
  absl::StatusOr<std::string> CompareSet(const std::string& key, const std::string& expected,
                                         const std::string& desired);

  // Extends the value. A missing key counts as empty.
  absl::Status Append(const std::string& key, const std::string& value);

  // Whether the key was set.
  absl::StatusOr<bool> Delete(const std::string& key);

  // In byte order.
  absl::StatusOr<std::vector<std::string>> Keys();

  // As they were passed to Open.
  const std::string& path() const { return path_; }
  int world_size() const { return world_size_; }

 private:
  FileStore(std::string path, int world_size, std::unique_ptr<StoreSession> session);

  // This process's session.
  StoreSession& session();

  const std::string path_;
  const int world_size_;
  std::atomic<StoreSession*> session_;  // Owned by the process that made it.
};

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_FILE_STORE_H_
