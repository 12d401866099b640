// The sizes at which the shared-memory route changes its ways. None changes a result.

#ifndef SHOAL_COLLECTIVES_SHM_TUNING_H_
#define SHOAL_COLLECTIVES_SHM_TUNING_H_

#include <algorithm>
#include <cstddef>

#include "collectives/shm/layout.h"

namespace shoal::shm {

// Must be the same on all ranks.
struct Tuning {
  static Tuning For(int ranks, bool crowded) {
    Tuning tuning;
    // With a core each, a step is cheap, and its data should stay in the cores' own caches. When
    // ranks take turns on the cores, each step costs context switches, so there should be few.
    tuning.step_bytes = crowded ? Slot::kDataBytes : size_t{256} << 10;
    // Slicing takes a second step, to save each rank reading and reducing all the others' data.
    tuning.slice_from_bytes = (crowded ? size_t{64} << 10 : size_t{16} << 10) / ranks;
    if (ranks == 2) tuning.slice_from_bytes = size_t{128} << 10;
    return tuning;
  }

  // What a rank stages in one step when it gives each of `parts` takers a part of their own.
  size_t PartBytes(int parts) const {
    return std::max(step_bytes / parts / kCacheLine * kCacheLine, kCacheLine);
  }

  // The most that a rank stages in one step.
  size_t step_bytes;

  // From this size on, each rank reduces one slice and the results are gathered.
  size_t slice_from_bytes;

  // From this size on, shared buffers are read in place. Below it, the extra steps that keep them
  // safe from their owners cost more than staging does.
  size_t in_place_from_bytes = size_t{32} << 10;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_TUNING_H_
