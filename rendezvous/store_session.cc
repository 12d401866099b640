#include "rendezvous/store_session.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <set>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/interrupt.h"
#include "base/poll.h"
#include "base/status.h"

namespace shoal {
namespace {

// About as long as a small write holds the turn. Pauses double from here.
constexpr Duration kFirstPause = std::chrono::microseconds(20);

// Whoever keeps the turn for this long is a user too, and can be left to remove the file.
constexpr Duration kLeaveTimeout = std::chrono::seconds(2);

// A wait's last look may be held up for this long past its deadline by a busy writer.
constexpr Duration kLastLookTimeout = std::chrono::milliseconds(100);

struct OpenSessions {
  std::mutex mutex;
  std::set<StoreSession*> all;
};

// A program that exits without destroying its store must not look killed. This runs after the
// program's own exit handlers, which may still use the store.
[[gnu::destructor]] void LeaveAtExit() {
  auto& sessions = PerProcess<OpenSessions>();
  const std::lock_guard lock(sessions.mutex);
  for (StoreSession* session : sessions.all) session->Leave();
}

}  // namespace

absl::StatusOr<std::unique_ptr<StoreSession>> StoreSession::Open(const std::string& path,
                                                                 uint32_t world_size,
                                                                 Duration lock_timeout) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError("the path is empty or has a null byte");
  }
  std::error_code error;
  const std::string absolute_path = std::filesystem::absolute(path, error);
  if (error) return absl::NotFoundError("finding the working directory: " + error.message());

  std::unique_ptr<StoreSession> session(new StoreSession(absolute_path, lock_timeout));
  SHOAL_RETURN_IF_ERROR(session->Retry(lock_timeout, [&] {
    absl::StatusOr<bool> joined = session->file_.TryJoin(world_size);
    session->job_ = session->file_.job();
    return joined;
  }));
  return session;
}

StoreSession::StoreSession(const std::string& absolute_path, Duration lock_timeout)
    : path_(absolute_path), lock_timeout_(lock_timeout), file_(absolute_path) {
  auto& sessions = PerProcess<OpenSessions>();
  const std::lock_guard lock(sessions.mutex);
  sessions.all.insert(this);
}

StoreSession::~StoreSession() {
  Leave();
  auto& sessions = PerProcess<OpenSessions>();
  const std::lock_guard lock(sessions.mutex);
  sessions.all.erase(this);
}

std::unique_ptr<StoreSession> StoreSession::ForChild() const {
  std::unique_ptr<StoreSession> session(new StoreSession(path_, lock_timeout_));
  session->job_ = job_;
  return session;
}

absl::Status StoreSession::Read(absl::FunctionRef<void(const store_format::Table&)> look,
                                Duration timeout) {
  return Use(std::min(timeout, lock_timeout_), [&] {
    absl::StatusOr<bool> read = file_.TryRead();
    if (read.value_or(false)) look(file_.table());
    return read;
  });
}

absl::Status StoreSession::Update(absl::FunctionRef<absl::Status(StoreFile&)> decide,
                                  Duration timeout) {
  return Use(std::min(timeout, lock_timeout_),
             [&] { return file_.TryUpdate([&] { return decide(file_); }); });
}

absl::Status StoreSession::Await(
    Deadline deadline, absl::FunctionRef<absl::Status(const store_format::Table&)> check) {
  FileWatch* watch = nullptr;
  while (true) {
    const uint64_t ticket = watch != nullptr ? watch->Ticket() : 0;
    const bool last_look = deadline.Expired();
    absl::Status verdict;
    SHOAL_RETURN_IF_ERROR(Use(std::max(deadline.Remaining(), kLastLookTimeout), [&] {
      absl::StatusOr<bool> read = file_.TryRead();
      if (read.value_or(false)) verdict = check(file_.table());
      if (last_look && !verdict.ok() && file_.IsDetached()) {
        verdict = Annotate("the file was removed while in use", verdict);
      }
      return read;
    }));
    if (verdict.ok() || last_look) return verdict;
    SHOAL_RETURN_IF_ERROR(CheckInterrupt());
    if (watch == nullptr) {
      watch = &this->watch();  // And look again, for a write that came before the watch did.
    } else {
      watch->Sleep(ticket, std::min(deadline.Remaining(), kWatchInterval));
    }
  }
}

// Not interruptible, since it is short, and may run when the interpreter is gone.
void StoreSession::Leave() {
  const Deadline deadline = Deadline::After(std::min(kLeaveTimeout, lock_timeout_));
  const std::lock_guard lock(mutex_);
  left_ = true;
  for (Duration pause = kFirstPause; !file_.TryLeave().value_or(true) && !deadline.Expired();
       pause = std::min(2 * pause, kWatchInterval)) {
    std::this_thread::sleep_for(pause);
  }
  file_.Close();
}

// The kernel's own wait for a lock has no deadline, so this polls.
absl::Status StoreSession::Retry(Duration timeout,
                                 absl::FunctionRef<absl::StatusOr<bool>()> attempt) {
  SHOAL_ASSIGN_OR_RETURN(const bool done,
                         PollUntil(Deadline::After(timeout), [&]() -> absl::StatusOr<bool> {
                           const std::lock_guard lock(mutex_);
                           if (left_) return absl::CancelledError("the process is exiting");
                           return attempt();
                         }));
  if (done) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrCat("another process has kept the file locked for ",
                                                  FormatDuration(timeout),
                                                  ". Look for one that is stopped"));
}

absl::Status StoreSession::Use(Duration timeout,
                               absl::FunctionRef<absl::StatusOr<bool>()> attempt) {
  return Retry(timeout, [&]() -> absl::StatusOr<bool> {
    if (!file_.is_open()) {
      const absl::StatusOr<bool> opened = file_.TryRejoin(job_);
      if (!opened.ok()) return Annotate("first use after a fork", opened.status());
      if (!*opened) return false;
    }
    return attempt();
  });
}

FileWatch& StoreSession::watch() {
  const std::lock_guard lock(mutex_);
  if (!watch_) watch_.emplace(path_);
  return *watch_;
}

}  // namespace shoal
