#ifndef SHOAL_ALLOCATOR_STATS_H_
#define SHOAL_ALLOCATOR_STATS_H_

#include <cstdint>

namespace shoal {

// One process's figures, summed over the kinds of memory. Bytes of its own blocks are counted after
// rounding to a size class.
struct AllocatorStats {
  uint64_t allocated_bytes = 0;  // In its own blocks that it holds, or that a stream still uses.
  uint64_t peak_allocated_bytes = 0;
  uint64_t lent_bytes = 0;      // In its own blocks that only tickets or other processes hold.
  uint64_t cached_bytes = 0;    // Free, and not yet returned to the system.
  uint64_t imported_bytes = 0;  // In blocks that it holds by ticket or by inheritance.
  uint64_t segments = 0;
  uint64_t imported_segments = 0;

  // Totals since the process began.
  uint64_t allocations = 0;
  uint64_t cache_hits = 0;
  uint64_t exports = 0;
  uint64_t imports = 0;
};

}  // namespace shoal

#endif  // SHOAL_ALLOCATOR_STATS_H_
