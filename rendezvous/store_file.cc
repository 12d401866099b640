#include "rendezvous/store_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <system_error>

#include "base/status.h"
#include "base/token.h"
#include "ipc/file_size_limit.h"

namespace shoal {
namespace {

using store_format::Commit;
using store_format::kHeaderBytes;

constexpr mode_t kOwnerOnly = 0600;

struct Range {
  off_t start;
  off_t length;
};
constexpr Range kTurn = {0, 1};
constexpr Range kUserLock = {1, 1};
constexpr Range kCountedUserLock = {2, 1};
constexpr Range kBothUserLocks = {1, 2};
constexpr Range kAllLocks = {0, 3};

// The log is rewritten at twice its shortest size plus this, so that a write costs constant time
// on average, and a small store is not rewritten every few writes.
constexpr uint64_t kCompactionSlack = 64 << 10;

// False if another user is in the way.
absl::StatusOr<bool> TryLock(int fd, Range range, int16_t type) {
  struct flock lock = {
      .l_type = type, .l_whence = SEEK_SET, .l_start = range.start, .l_len = range.length};
  if (fcntl(fd, F_OFD_SETLK, &lock) == 0) return true;
  if (errno == EAGAIN || errno == EACCES || errno == EINTR) return false;
  return ErrnoError("locking the file, which needs a file system with fcntl locks");
}

void Unlock(int fd, Range range) { TryLock(fd, range, F_UNLCK).IgnoreError(); }

absl::StatusOr<bool> NobodyElseHolds(int fd, Range range) {
  struct flock lock = {
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = range.start, .l_len = range.length};
  if (fcntl(fd, F_OFD_GETLK, &lock) != 0) return ErrnoError("looking for the file's users");
  return lock.l_type == F_UNLCK;
}

absl::StatusOr<struct stat> Stat(int fd) {
  struct stat info = {};
  if (fstat(fd, &info) != 0) return ErrnoError("examining the file");
  return info;
}

// Fewer bytes than `size` where the file ends sooner.
absl::StatusOr<std::string> ReadAt(int fd, uint64_t offset, size_t size) {
  std::string bytes(size, '\0');
  size_t done = 0;
  while (done < size) {
    const ssize_t count = pread(fd, &bytes[done], size - done, static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return ErrnoError("reading the file");
    done += std::max<ssize_t>(count, 0);
  }
  bytes.resize(done);
  return bytes;
}

absl::Status WriteAt(int fd, uint64_t offset, std::string_view bytes) {
  if (!ipc::FileMayReach(offset + bytes.size())) return ErrnoError("writing the file");
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        pwrite(fd, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) return ErrnoError("writing the file");
    done += std::max<ssize_t>(count, 0);
  }
  return absl::OkStatus();
}

absl::Status Truncate(int fd, uint64_t size) {
  if (ftruncate(fd, static_cast<off_t>(size)) != 0) return ErrnoError("truncating the file");
  return absl::OkStatus();
}

// True if the later commit's log is the earlier one's, and perhaps more.
bool SameLog(const Commit& a, const Commit& b) { return a.job == b.job && a.epoch == b.epoch; }

}  // namespace

absl::StatusOr<bool> StoreFile::TryJoin(uint32_t world_size) {
  return TryOpen(O_CREAT, /*counted=*/world_size != 0, [&] { return Enter(world_size); });
}

absl::StatusOr<bool> StoreFile::TryRejoin(uint64_t job) {
  return TryOpen(0, /*counted=*/false, [&] {
    SHOAL_RETURN_IF_ERROR(LoadWithTurn());
    if (commit_.job != job) return absl::NotFoundError("another job has taken over the file");
    return absl::OkStatus();
  });
}

absl::StatusOr<bool> StoreFile::TryOpen(int flags, bool counted,
                                        absl::FunctionRef<absl::Status()> enter) {
  const auto attempt = [&]() -> absl::StatusOr<bool> {
    // Looked at first, since merely opening a FIFO or a device has effects.
    if (struct stat info = {}; stat(path_.c_str(), &info) == 0 && !S_ISREG(info.st_mode)) {
      return absl::FailedPreconditionError(S_ISDIR(info.st_mode) ? "it is a directory, not a file"
                                                                 : "it is not a regular file");
    }
    fd_ = UninheritedFd::Open([&] {
      return open(path_.c_str(), flags | O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, kOwnerOnly);
    });
    if (!fd_.valid()) return ErrnoError("opening the file");
    SHOAL_ASSIGN_OR_RETURN(const std::string head, ReadAt(fd_.get(), 0, kHeaderBytes));
    SHOAL_RETURN_IF_ERROR(store_format::CheckPreamble(head));

    SHOAL_ASSIGN_OR_RETURN(const bool locked, TryLock(fd_.get(), kTurn, F_WRLCK));
    // The last user may have removed the file since it was opened.
    if (!locked || IsDetached()) return false;
    // User locks change only within a turn, so whoever has the turn can tell whether it is alone.
    SHOAL_ASSIGN_OR_RETURN(const bool is_user,
                           TryLock(fd_.get(), counted ? kBothUserLocks : kUserLock, F_RDLCK));
    if (!is_user) return false;
    SHOAL_RETURN_IF_ERROR(enter());
    Unlock(fd_.get(), kTurn);
    return true;
  };
  absl::StatusOr<bool> opened = attempt();
  if (!opened.value_or(false)) Close();
  return opened;
}

absl::Status StoreFile::Enter(uint32_t world_size) {
  SHOAL_ASSIGN_OR_RETURN(const bool alone, NobodyElseHolds(fd_.get(), kUserLock));
  absl::Status loaded = LoadWithTurn();
  if (!loaded.ok() && !(alone && absl::IsDataLoss(loaded))) return loaded;
  // A file without users is either waiting for the rest of its job, or left over.
  const bool awaited =
      loaded.ok() && commit_.parked != 0 && (world_size == 0 || world_size == commit_.world_size);
  if (alone && !awaited) SHOAL_RETURN_IF_ERROR(StartJob());
  if (world_size == 0) return absl::OkStatus();

  Commit next = commit_;
  next.world_size = std::max(next.world_size, world_size);
  ++next.joined;
  next.parked = 0;
  return Publish(next);
}

absl::Status StoreFile::StartJob() {
  SHOAL_ASSIGN_OR_RETURN(const struct stat info, Stat(fd_.get()));
  // Some file systems have no modes. But another user's file would show that user the secrets
  // that ranks exchange.
  if ((info.st_mode & ALLPERMS) != kOwnerOnly && fchmod(fd_.get(), kOwnerOnly) != 0 &&
      info.st_uid != geteuid()) {
    return ErrnoError("making another user's file private");
  }
  // ext4 answers a truncation to zero by flushing the file when it is closed, so keep a byte.
  if (info.st_size > 1) SHOAL_RETURN_IF_ERROR(Truncate(fd_.get(), 1));
  SHOAL_RETURN_IF_ERROR(
      WriteAt(fd_.get(), 0, store_format::EncodeHeader({.job = Token::Random().low})));
  Forget();
  return LoadWithTurn();
}

absl::StatusOr<bool> StoreFile::TryLeave() {
  if (!is_open()) return true;
  return TryWithTurn([&]() -> absl::Status {
    SHOAL_ASSIGN_OR_RETURN(const bool alone, NobodyElseHolds(fd_.get(), kUserLock));
    // Uncounted users don't delay parking: a forked child often ends without closing anything.
    SHOAL_ASSIGN_OR_RETURN(const bool none_counted, NobodyElseHolds(fd_.get(), kCountedUserLock));
    if (none_counted && !IsDetached()) {
      SHOAL_RETURN_IF_ERROR(LoadWithTurn());
      if (commit_.joined < commit_.world_size) {
        Commit next = commit_;
        next.parked = 1;
        SHOAL_RETURN_IF_ERROR(Publish(next));
      } else if (alone) {
        // A symbolic link is the caller's, and stays. A file that can't be removed is left over,
        // which is safe.
        std::error_code ignored;
        std::filesystem::remove(std::filesystem::canonical(path_, ignored), ignored);
      }
    }
    // Within the turn, or two users leaving together could each count on the other.
    Close();
    return absl::OkStatus();
  });
}

void StoreFile::Close() {
  // A child that is just being forked or spawned shares the open file, and would prolong its locks.
  if (is_open()) Unlock(fd_.get(), kAllLocks);
  fd_ = {};
  Forget();
}

absl::StatusOr<bool> StoreFile::TryRead() {
  // Taking a lock, even one already held, makes an NFS client check its cache with the server.
  SHOAL_RETURN_IF_ERROR(TryLock(fd_.get(), kUserLock, F_RDLCK).status());
  SHOAL_ASSIGN_OR_RETURN(const Load load, LoadChanges());
  if (load == Load::kCurrent) return true;
  return TryWithTurn([&] { return LoadWithTurn(); });
}

absl::StatusOr<bool> StoreFile::TryUpdate(absl::FunctionRef<absl::Status()> decide) {
  return TryWithTurn([&] {
    SHOAL_RETURN_IF_ERROR(LoadWithTurn());
    return decide();
  });
}

absl::Status StoreFile::Write(store_format::Change change, std::string_view key,
                              std::string_view value) {
  const std::string record = store_format::EncodeRecord(change, key, value);
  SHOAL_RETURN_IF_ERROR(WriteAt(fd_.get(), commit_.end, record));
  Commit next = commit_;
  next.end += record.size();
  SHOAL_RETURN_IF_ERROR(Publish(next));
  table_.Replay(record);
  loaded_ = next.end;
  // The change is made, so a failure to tidy up after it is not the caller's.
  if (next.end - kHeaderBytes > 2 * table_.snapshot_bytes() + kCompactionSlack) {
    Compact().IgnoreError();
  }
  return absl::OkStatus();
}

bool StoreFile::IsDetached() const {
  struct stat held = {};
  struct stat named = {};
  return fstat(fd_.get(), &held) != 0 || stat(path_.c_str(), &named) != 0 ||
         held.st_dev != named.st_dev || held.st_ino != named.st_ino;
}

absl::StatusOr<bool> StoreFile::TryWithTurn(absl::FunctionRef<absl::Status()> body) {
  SHOAL_ASSIGN_OR_RETURN(const bool locked, TryLock(fd_.get(), kTurn, F_WRLCK));
  if (!locked) return false;
  absl::Status status = body();
  if (is_open()) Unlock(fd_.get(), kTurn);
  if (!status.ok()) return status;
  return true;
}

absl::StatusOr<StoreFile::Load> StoreFile::LoadChanges() {
  SHOAL_ASSIGN_OR_RETURN(const std::string header, ReadAt(fd_.get(), 0, kHeaderBytes));
  if (!header_.empty() && header == header_) return Load::kCurrent;
  // One read could span two commits, and so find neither.
  SHOAL_ASSIGN_OR_RETURN(const std::string header_again, ReadAt(fd_.get(), 0, kHeaderBytes));
  if (header_again != header) return Load::kRaced;
  const std::optional<Commit> commit = store_format::DecodeHeader(header);
  if (!commit) return Load::kDamaged;

  const bool grew = SameLog(*commit, commit_) && commit->begin <= loaded_ && loaded_ <= commit->end;
  const uint64_t from = grew ? loaded_ : commit->begin;
  SHOAL_ASSIGN_OR_RETURN(const struct stat info, Stat(fd_.get()));
  const uint64_t to = std::clamp<uint64_t>(info.st_size, from, commit->end);
  SHOAL_ASSIGN_OR_RETURN(const std::string log, ReadAt(fd_.get(), from, to - from));
  SHOAL_ASSIGN_OR_RETURN(const std::string header_after, ReadAt(fd_.get(), 0, kHeaderBytes));
  const std::optional<Commit> after = store_format::DecodeHeader(header_after);
  if (!after || !SameLog(*after, *commit)) return Load::kRaced;

  if (!grew) table_ = {};
  commit_ = *commit;
  loaded_ = from + table_.Replay(log);
  header_ = loaded_ == commit_.end ? header : "";
  if (loaded_ == commit_.end) return Load::kCurrent;
  return to < commit_.end ? Load::kCutShort : Load::kDamaged;
}

absl::Status StoreFile::LoadWithTurn() {
  SHOAL_ASSIGN_OR_RETURN(const struct stat info, Stat(fd_.get()));
  if (static_cast<uint64_t>(info.st_size) < loaded_) Forget();
  SHOAL_ASSIGN_OR_RETURN(const Load load, LoadChanges());
  if (load == Load::kCurrent) return absl::OkStatus();
  if (load != Load::kCutShort) {
    return absl::DataLossError("the file is damaged: something else has written to it");
  }
  // No killed writer leaves this, but a machine that lost power can. The whole records stand.
  Commit next = commit_;
  next.end = loaded_;
  ++next.epoch;
  return Publish(next);
}

void StoreFile::Forget() {
  table_ = {};
  loaded_ = 0;
  header_.clear();
}

absl::Status StoreFile::Publish(Commit next) {
  next.sequence = commit_.sequence + 1;
  header_.clear();
  SHOAL_RETURN_IF_ERROR(
      WriteAt(fd_.get(), store_format::SlotOffset(next), store_format::EncodeSlot(next)));
  commit_ = next;
  return absl::OkStatus();
}

// In place, since the users' locks are on this inode. The snapshot goes behind the log and then to
// the front, so neither copy overwrites the log that is committed at the time.
absl::Status StoreFile::Compact() {
  const std::string snapshot = table_.Snapshot();
  for (const uint64_t begin : {commit_.end, uint64_t{kHeaderBytes}}) {
    SHOAL_RETURN_IF_ERROR(WriteAt(fd_.get(), begin, snapshot));
    Commit next = commit_;
    next.begin = begin;
    next.end = begin + snapshot.size();
    ++next.epoch;
    SHOAL_RETURN_IF_ERROR(Publish(next));
    loaded_ = next.end;
  }
  return Truncate(fd_.get(), commit_.end);
}

}  // namespace shoal
