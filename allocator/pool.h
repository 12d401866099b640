#ifndef SHOAL_ALLOCATOR_POOL_H_
#define SHOAL_ALLOCATOR_POOL_H_

#include <cstddef>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "allocator/free_ranges.h"
#include "allocator/memory.h"
#include "allocator/segment.h"

namespace shoal::allocator {

// Segments that this process owns, and their free space. Free space is *cached* while it has its
// pages, and *vacant* once it has none. A segment that is all vacant is retired. Ranges of two
// segments never merge, because their data never touch. Not thread-safe.
class Pool {
 public:
  struct Limits {
    size_t first_segment_bytes;
    size_t cache_bytes;
  };

  Pool(const Memory& memory, const Limits& limits) : memory_(memory), limits_(limits) {}

  // Null unless the cache has `size` bytes in one piece.
  std::byte* TakeCached(size_t size) { return cached_.Take(size); }

  // Whole pages, which the caller must commit. Adds a segment if it must.
  absl::StatusOr<Range> TakeVacant(size_t size);

  // Takes back a range that has its pages. The oldest ranges leave a cache that is over its limit.
  void Cache(Range range);

  // Takes back whole pages, and returns their memory to the system.
  void Vacate(Range range);

  // Vacates cached pages until at most `keep` bytes, or only parts of pages, are left.
  void Trim(size_t keep);

  // The segment of an address that this pool gave out.
  const std::shared_ptr<Segment>& SegmentOf(std::byte* address) const;

  const std::map<std::byte*, std::shared_ptr<Segment>>& segments() const { return segments_; }
  size_t cached_bytes() const { return cached_.bytes(); }

 private:
  Memory memory_;
  Limits limits_;
  std::map<std::byte*, std::shared_ptr<Segment>> segments_;
  FreeRanges cached_;
  FreeRanges vacant_;
  size_t untrimmable_bytes_ = 0;  // What the last Trim wanted to vacate and could not.
};

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_POOL_H_
