// One user's hold on a FileStore's file, and its copy of the contents.
//
// Locks on single bytes coordinate the users. One at a time has the "turn", to write. All share the
// user lock while they have the file open, which tells a live job from a dead one; those that count
// toward the world size share a second. The locks belong to the open file, so the kernel drops them
// at a death, and a forked child has none. Readers need no turn: they trust what they have read if
// the log was not rewritten meanwhile.

#ifndef SHOAL_RENDEZVOUS_STORE_FILE_H_
#define SHOAL_RENDEZVOUS_STORE_FILE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/fork.h"
#include "rendezvous/store_format.h"

namespace shoal {

// Not thread-safe. No call waits for another process: those that return a bool say whether they
// are done, and false means to call again later.
class StoreFile {
 public:
  explicit StoreFile(std::string absolute_path) : path_(std::move(absolute_path)) {}

  // Opens the file as one of `world_size` users, or as an uncounted one if that is zero. Creates it
  // if it is missing, and empties it if a dead job left it.
  absl::StatusOr<bool> TryJoin(uint32_t world_size);

  // Opens the file as an uncounted user, provided that it still belongs to `job`.
  absl::StatusOr<bool> TryRejoin(uint64_t job);

  // Closes the file. Its last user removes it, unless others are still to come.
  absl::StatusOr<bool> TryLeave();

  // Closes the file as a death would.
  void Close();

  // Brings table() up to date.
  absl::StatusOr<bool> TryRead();

  // Takes the turn, then calls `decide` with table() up to date. It may call Write.
  absl::StatusOr<bool> TryUpdate(absl::FunctionRef<absl::Status()> decide);
  absl::Status Write(store_format::Change change, std::string_view key, std::string_view value);

  const store_format::Table& table() const { return table_; }
  uint64_t job() const { return commit_.job; }
  bool is_open() const { return fd_.valid(); }

  // True if the path no longer leads to this file.
  bool IsDetached() const;

 private:
  enum class Load : uint8_t { kCurrent, kRaced, kCutShort, kDamaged };

  absl::StatusOr<bool> TryOpen(int flags, bool counted, absl::FunctionRef<absl::Status()> enter);
  absl::Status Enter(uint32_t world_size);
  absl::Status StartJob();
  absl::StatusOr<bool> TryWithTurn(absl::FunctionRef<absl::Status()> body);

  absl::StatusOr<Load> LoadChanges();
  absl::Status LoadWithTurn();
  void Forget();
  absl::Status Publish(store_format::Commit next);
  absl::Status Compact();

  const std::string path_;
  UninheritedFd fd_;

  // table_ is the log of commit_ up to the offset loaded_, which is zero if nothing is loaded.
  // header_ is the header that it was last found current with, or empty.
  store_format::Commit commit_;
  store_format::Table table_;
  uint64_t loaded_ = 0;
  std::string header_;
};

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_STORE_FILE_H_
