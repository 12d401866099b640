#include "collectives/shm/tuning.h"

#include <fstream>
#include <string>

namespace shoal::shm {
namespace {

// The largest cache that one core uses, or 0 if the kernel does not say. The C library's figure is
// no substitute: on AMD's processors it is the sum of caches that a core can't reach.
size_t LastLevelCacheBytes() {
  size_t largest = 0;
  for (int index = 0;; ++index) {
    std::ifstream file("/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index) +
                       "/size");
    size_t kib = 0;
    if (!(file >> kib)) return largest;
    largest = std::max(largest, kib * Tuning::kKiB);
  }
}

bool MigratesWrittenLines() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

Tuning Tuning::For(int ranks, bool oversubscribed) {
  const bool two_cores = ranks == 2 && !oversubscribed;
  // A step's data should stay in the cores' own caches, and yet each rank's share of it should
  // be large beside the cost of the step.
  const size_t least = (two_cores ? 128 : 256) * kKiB;
  const size_t step = std::clamp<size_t>(ranks * 32 * kKiB, least, Slot::kDataBytes);
  // Slicing takes a second step, to save each rank reading and reducing all the others' data.
  // When ranks take turns on the cores, that step costs context switches.
  const size_t slice_from = std::max(64 * kKiB / ranks, oversubscribed ? 8 * kKiB : kKiB);
  Tuning tuning = {.step_bytes = step, .slice_from_bytes = slice_from};
  // The slots and the rest of the program need a part of the cache too.
  if (const size_t cache = LastLevelCacheBytes(); cache != 0) {
    tuning.cached_bytes = std::min(cache / 3 * 2, tuning.cached_bytes);
  }
  if (MigratesWrittenLines()) {
    tuning.claim_from_bytes = tuning.stream_staging_from_bytes = 4 * kKiB;
  }
  if (ranks <= 4) tuning.interleave_from_bytes = step;
  if (two_cores) {
    // Two ranks' staging sends each line between the cores once. In place, a line that the peer has
    // read must also be won back, which pays only when the buffers outgrow the cores' own caches.
    tuning.all_reduce_zero_copy_from_bytes = 2 * kMiB;
    tuning.one_way_step_bytes = 16 * kKiB;
  }
  return tuning;
}

}  // namespace shoal::shm
