#ifndef SHOAL_ALLOCATOR_SEGMENT_H_
#define SHOAL_ALLOCATOR_SEGMENT_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "allocator/ledger.h"
#include "base/token.h"
#include "ipc/endpoint.h"
#include "ipc/shared_memory.h"

namespace shoal::allocator {

size_t PageSize();

// The unit that processes map, at one descriptor each: a ledger, then the data that blocks are cut
// from. Only the pages in use take memory. The const methods are thread-safe.
class Segment {
 public:
  // A new segment that this process owns. `size` is a multiple of the page size.
  static absl::StatusOr<std::shared_ptr<Segment>> Create(size_t size);

  // Another process's segment. Fails if `memory` holds anything else.
  static absl::StatusOr<std::shared_ptr<Segment>> Open(std::shared_ptr<ipc::SharedMemory> memory);

  const Token& id() const { return memory_->id(); }
  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  bool Contains(uint64_t offset, uint64_t bytes) const {
    return offset <= size_ && bytes <= size_ - offset;
  }

  // Gives a page-aligned range of the data its pages, or takes them away in every process.
  absl::Status Commit(std::byte* start, size_t bytes) const;
  void Decommit(std::byte* start, size_t bytes) const;

  Ledger& ledger() { return ledger_; }

  // What lets a peer fetch the segment from this process, for as long as this object lives.
  absl::StatusOr<ipc::Voucher> Voucher();

  // In a forked child: forgets the parent's seat and voucher.
  void Inherit();

 private:
  Segment(std::shared_ptr<ipc::SharedMemory> memory, size_t size);

  const std::shared_ptr<ipc::SharedMemory> memory_;
  std::byte* const data_;
  const size_t size_;
  Ledger ledger_;
  std::unique_ptr<ipc::Offer> offer_;
};

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_SEGMENT_H_
