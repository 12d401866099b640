#ifndef SHOAL_RENDEZVOUS_STORE_SESSION_H_
#define SHOAL_RENDEZVOUS_STORE_SESSION_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/fork.h"
#include "rendezvous/file_watch.h"
#include "rendezvous/store_file.h"

namespace shoal {

// A StoreFile as the threads of one process share it: with the locking and the waiting. It leaves
// the file when it is destroyed or the process exits. Callbacks run under the session's lock.
class StoreSession {
 public:
  static absl::StatusOr<std::unique_ptr<StoreSession>> Open(const std::string& path,
                                                            uint32_t world_size,
                                                            Duration lock_timeout);
  ~StoreSession();

  // An inherited session must be neither used nor destroyed, but can make the child one of its own.
  bool inherited() const { return stamp_.inherited(); }
  std::unique_ptr<StoreSession> ForChild() const;

  // Calls `look` with the current contents. Here and in Update, `timeout` can shorten the wait for
  // the lock.
  absl::Status Read(absl::FunctionRef<void(const store_format::Table&)> look,
                    Duration timeout = kForever);

  // Calls `decide` while no other user can write. It may call the file's Write.
  absl::Status Update(absl::FunctionRef<absl::Status(StoreFile&)> decide,
                      Duration timeout = kForever);

  // Calls `check` with the contents as they change, until it returns OK. At the deadline, returns
  // its last error.
  absl::Status Await(Deadline deadline,
                     absl::FunctionRef<absl::Status(const store_format::Table&)> check);

  // Every later call fails.
  void Leave();

 private:
  StoreSession(const std::string& absolute_path, Duration lock_timeout);

  absl::Status Retry(Duration timeout, absl::FunctionRef<absl::StatusOr<bool>()> attempt);
  absl::Status Use(Duration timeout, absl::FunctionRef<absl::StatusOr<bool>()> attempt);
  FileWatch& watch();

  const std::string path_;
  const Duration lock_timeout_;
  const ProcessStamp stamp_;
  uint64_t job_ = 0;  // Set once, before any other thread has the session.

  std::mutex mutex_;  // Only Leave sleeps with it held.
  StoreFile file_;
  bool left_ = false;
  std::optional<FileWatch> watch_;  // Made by the first wait: a user has few inotify instances.
};

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_STORE_SESSION_H_
