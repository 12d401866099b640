#ifndef SHOAL_IPC_SHARED_MEMORY_H_
#define SHOAL_IPC_SHARED_MEMORY_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/mapping.h"
#include "base/token.h"
#include "base/unique_fd.h"
#include "ipc/endpoint.h"

namespace shoal::ipc {

// A mapped memfd, sealed so that no process can shrink it under a reader. It has no name in any
// file system, and goes when its last holder does. A process opens and maps each one once, however
// many of its threads attach. Thread-safe.
class SharedMemory {
 public:
  // Zeroed memory that takes no pages until they are reserved or touched. `label` shows in
  // /proc/PID/maps.
  static absl::StatusOr<std::shared_ptr<SharedMemory>> Create(const char* label, size_t size);

  // The memory `id`, fetched with `handle` unless this process has it already.
  static absl::StatusOr<std::shared_ptr<SharedMemory>> Attach(const Token& id,
                                                              const FdHandle& handle,
                                                              Deadline deadline);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  const Token& id() const { return id_; }
  int fd() const { return fd_.get(); }
  std::byte* data() const { return mapping_.data(); }
  size_t size() const { return mapping_.size(); }

  // Backs a range with pages now, so that a shortage is an error here and not SIGBUS later.
  // After an error, a part of the range may have pages.
  absl::Status Reserve(size_t offset, size_t size) const;

  // A liveness lock tells peers that a process is still there. It is a POSIX record lock on a byte:
  // the kernel drops it when the process dies (reaped or not) or lets go of this memory, a forked
  // child does not inherit it, and it needs neither pidfd nor a shared PID namespace.
  absl::Status TakeLivenessLock(int holder) const;
  bool HeldByAnotherProcess(int holder) const;

 private:
  SharedMemory(const Token& id, UniqueFd fd, Mapping mapping)
      : id_(id), fd_(std::move(fd)), mapping_(std::move(mapping)) {}
  ~SharedMemory() = default;

  friend class SharedMemoryTable;

  Token id_;
  UniqueFd fd_;
  Mapping mapping_;
};

}  // namespace shoal::ipc

#endif  // SHOAL_IPC_SHARED_MEMORY_H_
