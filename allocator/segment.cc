#include "allocator/segment.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status.h"

namespace shoal::allocator {
namespace {

// The first bytes of a segment, written before any peer can see it.
struct alignas(64) Label {
  Token id;
  uint64_t size;
};

// Room for each of the smallest blocks to be held by a few processes, or one by very many.
size_t LedgerCapacity(size_t size) { return std::clamp<size_t>(size / 32, 1 << 18, 1 << 20); }

size_t DataOffset(size_t size) {
  const size_t used = sizeof(Label) + Ledger::Footprint(LedgerCapacity(size));
  return (used + PageSize() - 1) / PageSize() * PageSize();
}

}  // namespace

size_t PageSize() { return getpagesize(); }

Segment::Segment(std::shared_ptr<ipc::SharedMemory> memory, size_t size)
    : memory_(std::move(memory)),
      data_(memory_->data() + DataOffset(size)),
      size_(size),
      ledger_(*memory_, sizeof(Label), LedgerCapacity(size)) {}

absl::StatusOr<std::shared_ptr<Segment>> Segment::Create(size_t size) {
  SHOAL_ASSIGN_OR_RETURN(std::shared_ptr<ipc::SharedMemory> memory,
                         ipc::SharedMemory::Create("shoal-tensors", DataOffset(size) + size));
  SHOAL_RETURN_IF_ERROR(memory->Reserve(0, PageSize()));
  new (memory->data()) Label{memory->id(), size};
  std::shared_ptr<Segment> segment(new Segment(std::move(memory), size));
  SHOAL_RETURN_IF_ERROR(segment->ledger_.TakeOwnership());
  return segment;
}

absl::StatusOr<std::shared_ptr<Segment>> Segment::Open(std::shared_ptr<ipc::SharedMemory> memory) {
  Label label = {};
  std::memcpy(&label, memory->data(), std::min(sizeof label, memory->size()));
  if (label.id != memory->id() || label.size > memory->size() ||
      memory->size() - label.size != DataOffset(label.size)) {
    return absl::InvalidArgumentError("a peer sent memory that is not the segment it named");
  }
  return std::shared_ptr<Segment>(new Segment(std::move(memory), label.size));
}

absl::Status Segment::Commit(std::byte* start, size_t bytes) const {
  return memory_->Reserve(start - memory_->data(), bytes);
}

void Segment::Decommit(std::byte* start, size_t bytes) const {
  // Where a sandbox refuses this, the pages stay until they are reused or the segment goes.
  madvise(start, bytes, MADV_REMOVE);
}

absl::StatusOr<ipc::Voucher> Segment::Voucher() {
  if (offer_ == nullptr) {
    SHOAL_ASSIGN_OR_RETURN(offer_, ipc::Offer::Create(memory_->fd()));
  }
  return offer_->voucher();
}

void Segment::Inherit() {
  ledger_.LeaveSeat();
  offer_.reset();
}

}  // namespace shoal::allocator
