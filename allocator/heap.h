#ifndef SHOAL_ALLOCATOR_HEAP_H_
#define SHOAL_ALLOCATOR_HEAP_H_

#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "allocator/memory.h"
#include "allocator/pool.h"
#include "allocator/segment.h"
#include "allocator/stats.h"
#include "base/token.h"

namespace shoal::allocator {

// The memory of one kind that this process owns: size classes over a pool for small blocks and one
// for large, and the blocks that wait for other processes to let go. Not thread-safe.
class Heap {
 public:
  struct Piece {
    std::shared_ptr<Segment> segment;
    std::byte* start;
  };

  explicit Heap(const Memory& memory);

  // `lock` guards the heap. It is let go while the kernel finds pages, which can take seconds.
  absl::StatusOr<Piece> Allocate(size_t bytes, std::unique_lock<std::mutex>& lock);

  // Takes back what Allocate(bytes) gave. If it was ever `lent`, it waits for Reclaim.
  void Free(Piece piece, size_t bytes, bool lent);

  // Caches the lent blocks that no process holds any more.
  void Reclaim();

  // Clears void records, which other processes can't do for themselves.
  void SweepLedgers();

  void EmptyCache();

  // Null unless this process owns the segment.
  std::shared_ptr<Segment> Find(const Token& id) const;

  bool HasOpenTickets() const;

  // In a forked child: gives up everything, and returns the segments.
  std::vector<std::shared_ptr<Segment>> Abandon();

  // Adds its share to the figures that concern owned memory.
  void AddTo(AllocatorStats& total) const;

 private:
  std::vector<std::shared_ptr<Segment>> Segments() const;
  Pool& PoolFor(size_t size);
  std::byte* TakeCached(size_t size);
  absl::StatusOr<std::byte*> TakeFresh(size_t size, std::unique_lock<std::mutex>& lock);
  absl::Status CheckAvailable(size_t size);

  Memory memory_;
  std::array<Pool, 2> pools_;
  std::map<Segment*, std::vector<Range>> lent_;  // A lent block keeps its segment in its pool.
  size_t lent_blocks_ = 0;
  size_t bytes_since_reclaim_ = 0;
  size_t bytes_since_check_ = 0;
  AllocatorStats stats_;
};

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_HEAP_H_
