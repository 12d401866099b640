// The sizes at which the shared-memory route changes its ways. None changes a result.

#ifndef SHOAL_COLLECTIVES_SHM_TUNING_H_
#define SHOAL_COLLECTIVES_SHM_TUNING_H_

#include <algorithm>
#include <cstddef>

#include "collectives/call.h"
#include "collectives/group/layout.h"

namespace shoal::shm {

// Must be the same on all ranks, but for `stream_from_bytes`.
struct Tuning {
  static constexpr size_t kKiB = 1024;

  static Tuning For(int ranks, bool oversubscribed) {
    // A step's data should stay in the cores' own caches, and yet each rank's share of it should
    // be large beside the cost of the step.
    const size_t least = (ranks == 2 && !oversubscribed ? 128 : 256) * kKiB;
    const size_t step = std::clamp<size_t>(ranks * 32 * kKiB, least, Slot::kDataBytes);
    // Slicing takes a second step, to save each rank reading and reducing all the others' data.
    // When ranks take turns on the cores, that step costs context switches.
    const size_t slice_from = std::max(64 * kKiB / ranks, oversubscribed ? 8 * kKiB : kKiB);
    Tuning tuning = {.step_bytes = step, .slice_from_bytes = slice_from};
    // Two ranks' staging sends each line between the cores once. In place, a line that the peer has
    // read must also be won back, which pays only when the buffers outgrow the cores' own caches.
    if (ranks == 2 && !oversubscribed) tuning.all_reduce_zero_copy_from_bytes = 2 * kKiB * kKiB;
#ifdef __x86_64__
    // A Xeon's shared cache takes writes hardly faster than memory does.
    if (__builtin_cpu_is("intel"))
      tuning.stream_from_bytes = std::max<size_t>(16 / ranks, 4) * kKiB * kKiB;
#endif
    return tuning;
  }

  // What a rank stages in one step when it gives each of `parts` receivers a part of their own.
  size_t PartBytes(int parts) const {
    return std::max(step_bytes / parts / kCacheLine * kCacheLine, kCacheLine);
  }

  // Whether a call's output is too large to stay in cache anyway. Ranks need not agree on it.
  bool Streams(const Call& call) const {
    return call.longest() * (call.traits().output_per_rank ? call.size() : 1) >= stream_from_bytes;
  }

  // The most that a rank stages in one step.
  size_t step_bytes;

  // From this size on, each rank reduces one slice and the results are gathered.
  size_t slice_from_bytes;

  // From this size on, shared buffers are read in place. Below it, the extra steps that keep them
  // safe from their owners cost more than staging does.
  size_t zero_copy_from_bytes = 32 * kKiB;
  size_t all_reduce_zero_copy_from_bytes = zero_copy_from_bytes;

  // An output this large would not stay in a last-level cache, and is written around it.
  size_t stream_from_bytes = 32 * kKiB * kKiB;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_TUNING_H_
