#include "ipc/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/fork.h"
#include "base/status.h"
#include "ipc/file_size_limit.h"

namespace shoal::ipc {

// Keeps this process to one descriptor for each memory: closing a second one would drop the
// process's liveness locks. An entry stands from before its descriptor opens until after it closes,
// and is expired while either is under way.
class SharedMemoryTable {
 public:
  absl::StatusOr<std::shared_ptr<SharedMemory>> FindOrOpen(
      const Token& id, absl::FunctionRef<absl::StatusOr<UniqueFd>()> open) {
    {
      std::unique_lock lock(mutex_);
      while (!entries_.try_emplace(id).second) {
        if (auto memory = entries_[id].lock()) return memory;
        changed_.wait(lock);
      }
    }
    absl::StatusOr<std::shared_ptr<SharedMemory>> memory = Map(id, open());
    Settle(id, memory.value_or(nullptr));
    return memory;
  }

 private:
  absl::StatusOr<std::shared_ptr<SharedMemory>> Map(const Token& id, absl::StatusOr<UniqueFd> fd) {
    if (!fd.ok()) return fd.status();
    const int seals = fcntl(fd->get(), F_GET_SEALS);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
      return absl::FailedPreconditionError("a peer sent a file that is not sealed shared memory");
    }
    struct stat info = {};
    if (fstat(fd->get(), &info) != 0) return ErrnoError("measuring shared memory");
    SHOAL_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(fd->get(), info.st_size));
    return std::shared_ptr<SharedMemory>(new SharedMemory(id, *std::move(fd), std::move(mapping)),
                                         [this, id, stamp = ProcessStamp()](SharedMemory* memory) {
                                           delete memory;
                                           if (!stamp.inherited()) Settle(id, nullptr);
                                         });
  }

  void Settle(const Token& id, const std::shared_ptr<SharedMemory>& memory) {
    const std::lock_guard lock(mutex_);
    if (memory != nullptr) {
      entries_[id] = memory;
    } else {
      entries_.erase(id);
    }
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Token, std::weak_ptr<SharedMemory>> entries_;
};

namespace {

absl::StatusOr<UniqueFd> CreateSealedFile(const char* label, size_t size) {
  UniqueFd fd(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || !FileMayReach(size) || ftruncate(fd.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return ErrnoError(absl::StrCat("creating ", size, " bytes of shared memory (memfd_create)"));
  }
  return fd;
}

struct flock LockOfByte(int holder) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = holder, .l_len = 1};
}

}  // namespace

absl::StatusOr<std::shared_ptr<SharedMemory>> SharedMemory::Create(const char* label, size_t size) {
  return PerProcess<SharedMemoryTable>().FindOrOpen(Token::Random(),
                                                    [&] { return CreateSealedFile(label, size); });
}

absl::StatusOr<std::shared_ptr<SharedMemory>> SharedMemory::Attach(const Token& id,
                                                                   const FdHandle& handle,
                                                                   Deadline deadline) {
  return PerProcess<SharedMemoryTable>().FindOrOpen(id, [&] { return Fetch(handle, deadline); });
}

// Before Linux 6.11, any signal interrupts fallocate, which then gives back all that it has got. So
// under a sampling profiler a large call never ends, and the steps must fit between two signals.
absl::Status SharedMemory::Reserve(size_t offset, size_t size) const {
  constexpr size_t kLeastStep = 4096;
  size_t step = size;
  for (size_t done = 0; done < size;) {
    step = std::min(step, size - done);
    if (fallocate(fd(), 0, static_cast<off_t>(offset + done), static_cast<off_t>(step)) == 0) {
      done += step;
      step += step / 4;
    } else if (errno == EINTR) {
      step = std::max(step / 2, kLeastStep);
    } else if (errno == EOPNOTSUPP || errno == ENOSYS || errno == EPERM) {
      break;  // Where a kernel or a sandbox has no fallocate, pages come on first touch.
    } else {
      return ErrnoError(absl::StrCat("reserving ", size, " shared bytes"));
    }
  }
  return absl::OkStatus();
}

absl::Status SharedMemory::TakeLivenessLock(int holder) const {
  struct flock lock = LockOfByte(holder);
  if (fcntl(fd(), F_SETLK, &lock) != 0) return ErrnoError("locking shared memory");
  return absl::OkStatus();
}

bool SharedMemory::HeldByAnotherProcess(int holder) const {
  struct flock lock = LockOfByte(holder);
  // A query that fails is no evidence of a death.
  return fcntl(fd(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace shoal::ipc
