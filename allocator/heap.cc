#include "allocator/heap.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "allocator/available_memory.h"
#include "base/status.h"

namespace shoal::allocator {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;

// Small blocks have segments of their own, so that a label that is kept does not keep its batch.
constexpr size_t kLargestSmall = 64 * kKiB;
constexpr Pool::Limits kSmallLimits = {.first_segment_bytes = 4 * kMiB, .cache_bytes = 16 * kMiB};
constexpr Pool::Limits kLargeLimits = {.first_segment_bytes = 32 * kMiB, .cache_bytes = 256 * kMiB};

// Small blocks get their pages this many bytes at a time, to spread the system call.
constexpr size_t kSmallRefill = 256 * kKiB;

// Reading the limits costs about as much as committing 1% of this.
constexpr size_t kBytesBetweenChecks = 8 * kMiB;

// More than any address space holds, and little enough that rounding can't overflow.
constexpr size_t kLargestRequest = size_t{1} << 60;

// Eight classes to each doubling, so that near sizes reuse each other's blocks and waste at most
// an eighth. Large classes are whole pages.
size_t SizeClass(size_t bytes) {
  const size_t finest = bytes <= kLargestSmall ? 256 : PageSize();
  const size_t step = std::clamp(std::bit_floor(bytes) / 8, finest, 2 * kMiB);
  return (std::max<size_t>(bytes, 1) + step - 1) / step * step;
}

// Giving memory back to CUDA can wait for the GPU, so only EmptyCache does that.
Pool MakePool(const Memory& memory, Pool::Limits limits) {
  if (memory != Memory()) limits.cache_bytes = kLargestRequest;
  return {memory, limits};
}

}  // namespace

Heap::Heap(const Memory& memory)
    : memory_(memory), pools_{MakePool(memory, kSmallLimits), MakePool(memory, kLargeLimits)} {}

Pool& Heap::PoolFor(size_t size) { return pools_[size <= kLargestSmall ? 0 : 1]; }

absl::StatusOr<Heap::Piece> Heap::Allocate(size_t bytes, std::unique_lock<std::mutex>& lock) {
  const size_t size = SizeClass(std::min(bytes, kLargestRequest));
  std::byte* start = TakeCached(size);
  if (start != nullptr) {
    ++stats_.cache_hits;
  } else {
    SHOAL_ASSIGN_OR_RETURN(start, TakeFresh(size, lock));
  }
  ++stats_.allocations;
  stats_.allocated_bytes += size;
  stats_.peak_allocated_bytes = std::max(stats_.peak_allocated_bytes, stats_.allocated_bytes);
  return Piece{PoolFor(size).SegmentOf(start), start};
}

std::byte* Heap::TakeCached(size_t size) {
  bytes_since_reclaim_ += size;
  if (std::byte* start = PoolFor(size).TakeCached(size)) return start;
  // Looking at a lent block costs about as much as 256 bytes of new pages. Spending no more on the
  // one than on the other keeps allocation linear when a receiver keeps all that it gets.
  if (lent_blocks_ == 0 || bytes_since_reclaim_ / 256 < lent_blocks_) return nullptr;
  Reclaim();
  return PoolFor(size).TakeCached(size);
}

absl::StatusOr<std::byte*> Heap::TakeFresh(size_t size, std::unique_lock<std::mutex>& lock) {
  Pool& pool = PoolFor(size);
  const size_t fresh = size <= kLargestSmall ? kSmallRefill : size;
  if (memory_.kind != Memory::Kind::kGpu) SHOAL_RETURN_IF_ERROR(CheckAvailable(fresh));
  SHOAL_ASSIGN_OR_RETURN(const Range range, pool.TakeVacant(fresh));
  const Segment& segment = *pool.SegmentOf(range.start);  // It can't retire without `range`.
  lock.unlock();
  absl::Status committed = segment.Commit(range.start, range.size);
  lock.lock();
  if (!committed.ok()) {
    pool.Vacate(range);
    return committed;
  }
  if (fresh > size) pool.Cache({range.start + size, fresh - size});
  return range.start;
}

// The kernel meets a shortage of shared memory by killing a process, never with an error.
absl::Status Heap::CheckAvailable(size_t size) {
  if (bytes_since_check_ + size < kBytesBetweenChecks) {
    bytes_since_check_ += size;
    return absl::OkStatus();
  }
  // What passes now must leave room for what will go unchecked.
  const size_t needed = size + kBytesBetweenChecks;
  AvailableMemory available = ReadAvailableMemory();
  if (available.bytes < needed) {
    EmptyCache();
    available = ReadAvailableMemory();
  }
  if (available.bytes < needed) {
    return absl::ResourceExhaustedError(absl::StrCat("out of memory: ", available.limited_by,
                                                     " has ", available.bytes, " bytes available"));
  }
  bytes_since_check_ = 0;
  return absl::OkStatus();
}

void Heap::Free(Piece piece, size_t bytes, bool lent) {
  const Range range = {piece.start, SizeClass(bytes)};
  stats_.allocated_bytes -= range.size;
  if (!lent) return PoolFor(range.size).Cache(range);
  lent_[piece.segment.get()].push_back(range);
  ++lent_blocks_;
  stats_.lent_bytes += range.size;
}

void Heap::Reclaim() {
  bytes_since_reclaim_ = 0;
  std::vector<Range> returned;
  for (auto& [segment, ranges] : lent_) {
    const std::vector<uint64_t> pinned = segment->ledger().Sweep();
    std::erase_if(ranges, [&, data = segment->data()](Range range) {
      if (std::ranges::binary_search(pinned, static_cast<uint64_t>(range.start - data))) {
        return false;
      }
      returned.push_back(range);
      return true;
    });
  }
  std::erase_if(lent_, [](const auto& entry) { return entry.second.empty(); });
  for (const Range range : returned) {
    --lent_blocks_;
    stats_.lent_bytes -= range.size;
    PoolFor(range.size).Cache(range);
  }
}

std::vector<std::shared_ptr<Segment>> Heap::Segments() const {
  std::vector<std::shared_ptr<Segment>> segments;
  for (const Pool& pool : pools_) {
    for (const auto& [start, segment] : pool.segments()) segments.push_back(segment);
  }
  return segments;
}

void Heap::SweepLedgers() {
  for (const std::shared_ptr<Segment>& segment : Segments()) {
    if (!lent_.contains(segment.get())) segment->ledger().Sweep();
  }
  Reclaim();
}

void Heap::EmptyCache() {
  Reclaim();
  for (Pool& pool : pools_) pool.Trim(0);
}

std::shared_ptr<Segment> Heap::Find(const Token& id) const {
  for (const Pool& pool : pools_) {
    for (const auto& [start, segment] : pool.segments()) {
      if (segment->id() == id) return segment;
    }
  }
  return nullptr;
}

bool Heap::HasOpenTickets() const {
  return std::ranges::any_of(Segments(),
                             [](const auto& segment) { return segment->ledger().HasOpenClaims(); });
}

std::vector<std::shared_ptr<Segment>> Heap::Abandon() {
  std::vector<std::shared_ptr<Segment>> segments = Segments();
  *this = Heap(memory_);
  return segments;
}

void Heap::AddTo(AllocatorStats& total) const {
  total.allocated_bytes += stats_.allocated_bytes;
  total.peak_allocated_bytes += stats_.peak_allocated_bytes;
  total.lent_bytes += stats_.lent_bytes;
  total.allocations += stats_.allocations;
  total.cache_hits += stats_.cache_hits;
  for (const Pool& pool : pools_) {
    total.cached_bytes += pool.cached_bytes();
    total.segments += pool.segments().size();
  }
}

}  // namespace shoal::allocator
