// The key-value stores through which ranks find each other.

#ifndef SHOAL_STORE_H_
#define SHOAL_STORE_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/status.h"

namespace SHOAL_API_NAMESPACE {

// All that joining a group needs of a store. It may hold keys left by earlier runs. Keys and values
// are any bytes. The methods must not throw.
class Store {
 public:
  virtual ~Store() = default;

  // When this returns, every user of the store can see the value.
  virtual Status Set(const std::string& key, const std::string& value) = 0;

  // The key's value, or nothing if it is not set. Does not wait for it.
  virtual StatusOr<std::optional<std::string>> Find(const std::string& key) = 0;

  // The same, but kDeadlineExceeded if the store has not answered after `timeout`. A store that can
  // block overrides these, or else it holds a join past the group's timeout.
  virtual Status SetWithin(const std::string& key, const std::string& value, Duration /*timeout*/) {
    return Set(key, value);
  }
  virtual StatusOr<std::optional<std::string>> FindWithin(const std::string& key,
                                                          Duration /*timeout*/) {
    return Find(key);
  }
};

// A store in one file, for the processes that can reach it.
//
// Thread-safe, and a waiting thread holds up no other. A forked child may go on using it. A change
// is atomic, and every user can see it once the call returns. Every error names the path.
class FileStore final : public Store {
 public:
  // Anything longer is refused with kInvalidArgument.
  static constexpr size_t kMaxKeyBytes = size_t{64} << 10;
  static constexpr size_t kMaxValueBytes = size_t{64} << 20;

  // Opens the file, creating it if it is missing and emptying it if a killed job left it. Anything
  // at `path` but a store or an empty file is an error, and is left as it was.
  //
  // The file stays until `world_size` users have opened it and none has it open. A user that
  // passes zero or less, for unknown, is not counted. A call gives up after `lock_timeout` if
  // another user is stopped in the middle of a change.
  static StatusOr<std::unique_ptr<FileStore>> Open(
      const std::string& path, int world_size, Duration lock_timeout = std::chrono::seconds(30));

  ~FileStore() override;

  Status Set(const std::string& key, const std::string& value) override;
  StatusOr<std::optional<std::string>> Find(const std::string& key) override;
  Status SetWithin(const std::string& key, const std::string& value, Duration timeout) override;
  StatusOr<std::optional<std::string>> FindWithin(const std::string& key,
                                                  Duration timeout) override;

  // Waits until the key is set, or until all the keys are set at once. kDeadlineExceeded names
  // those that are missing.
  StatusOr<std::string> Get(const std::string& key, Duration timeout);
  Status Wait(const std::vector<std::string>& keys, Duration timeout);

  // Adds to a value kept as decimal text, and returns the sum. A missing key counts as zero.
  StatusOr<int64_t> Add(const std::string& key, int64_t amount);

  // Sets the key if its value is `expected`, or if it is missing and `expected` is empty. Returns
  // the value that it then has; or `expected` if it is still missing, as torch's stores do.
  StatusOr<std::string> CompareSet(const std::string& key, const std::string& expected,
                                   const std::string& desired);

  // Extends the value. A missing key counts as empty.
  Status Append(const std::string& key, const std::string& value);

  // Returns whether the key was set.
  StatusOr<bool> Delete(const std::string& key);

  // In byte order.
  StatusOr<std::vector<std::string>> Keys();

  // As they were passed to Open.
  const std::string& path() const;
  int world_size() const;

 private:
  struct Impl;
  explicit FileStore(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace SHOAL_API_NAMESPACE

#endif  // SHOAL_STORE_H_
