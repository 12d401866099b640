#ifndef SHOAL_ALLOCATOR_SEGMENT_H_
#define SHOAL_ALLOCATOR_SEGMENT_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "allocator/cuda_memory.h"
#include "allocator/ledger.h"
#include "allocator/memory.h"
#include "base/token.h"
#include "ipc/endpoint.h"
#include "ipc/shared_memory.h"

namespace shoal::allocator {

size_t PageSize();

// The unit that processes map, at one descriptor each: a ledger, then the data that blocks are cut
// from. Only the pages in use take memory. The const methods are thread-safe.
//
// A segment's data may be pinned, or on a GPU, and then it takes all of its memory from the start.
// Giving that back can wait for the GPU, and is undefined while a peer has it open. So such a
// segment is only *retired* by its last holder, and is released later.
class Segment {
 public:
  // A new segment that this process owns. `size` is a multiple of the page size.
  static absl::StatusOr<std::shared_ptr<Segment>> Create(size_t size, const Memory& kind);

  // Another process's segment. Fails if `memory` holds anything else. Device memory is opened for
  // the GPU `user`, or by default for the one that it is on.
  static absl::StatusOr<std::shared_ptr<Segment>> Open(std::shared_ptr<ipc::SharedMemory> memory,
                                                       int user = kNoGpu);

  // Releases the retired segments that no peer has open. Call it with no lock held.
  static void ReleaseRetired();

  const Token& id() const { return memory_->id(); }
  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  int gpu() const;  // kNoGpu for host memory, pinned or not.
  bool Contains(uint64_t offset, uint64_t bytes) const {
    return offset <= size_ && bytes <= size_ - offset;
  }

  // Whether the owner has retired it, or is gone.
  bool Abandoned() const;

  // Gives a page-aligned range of the data its pages, or takes them away in every process.
  absl::Status Commit(std::byte* start, size_t bytes) const;
  void Decommit(std::byte* start, size_t bytes) const;

  Ledger& ledger() { return ledger_; }

  // What lets a peer fetch the segment from this process, for as long as this object lives.
  absl::StatusOr<ipc::FdHandle> Handle();

  // In a forked child: forgets the parent's holder id and handle.
  void Inherit();

 private:
  Segment(std::shared_ptr<ipc::SharedMemory> memory, size_t size);
  static std::shared_ptr<Segment> Make(std::shared_ptr<ipc::SharedMemory> memory, size_t size);

  const std::shared_ptr<ipc::SharedMemory> memory_;
  std::unique_ptr<CudaMemory> cuda_;  // Released before `memory_`, and so before the lock.
  std::byte* data_ = nullptr;
  const size_t size_;
  Ledger ledger_;
  std::unique_ptr<ipc::FdExport> offer_;
};

// Why device memory can't be imported.
absl::Status OwnerGoneError();

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_SEGMENT_H_
