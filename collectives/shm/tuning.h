// The sizes at which the shared-memory route changes its ways. None changes a result.

#ifndef SHOAL_COLLECTIVES_SHM_TUNING_H_
#define SHOAL_COLLECTIVES_SHM_TUNING_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "collectives/call.h"
#include "collectives/group/layout.h"

namespace shoal::shm {

// Must be the same on all ranks, but where a field says otherwise.
struct Tuning {
  static constexpr size_t kKiB = 1024;
  static constexpr size_t kMiB = 1024 * kKiB;
  static constexpr size_t kNever = SIZE_MAX;

  static Tuning For(int ranks, bool oversubscribed);

  // For a call in which every rank has several threads.
  Tuning Threaded() const {
    Tuning threaded = *this;
    threaded.step_bytes = threaded_step_bytes;
    threaded.one_way_step_bytes = kNever;
    return threaded;
  }

  // What a rank stages in one step when it gives each of `parts` receivers a part of their own.
  size_t PartBytes(int parts) const {
    return std::max(step_bytes / parts / kCacheLine * kCacheLine, kCacheLine);
  }

  // Whether an output would not stay in cache anyway, given the bytes of all the ranks' buffers.
  bool Streams(size_t output_bytes, size_t all_bytes) const {
    return output_bytes >= stream_from_bytes && all_bytes >= cached_bytes;
  }

  bool Streams(const Call& call) const {
    const OperationTraits& traits = call.traits();
    const auto holders = [&](Holders which) { return which == Holders::kAll ? call.size() : 1; };
    const size_t input = call.longest() * (traits.input_per_rank ? call.size() : 1);
    const size_t output = call.longest() * (traits.output_per_rank ? call.size() : 1);
    return output >= stream_from_bytes &&
           Streams(output, input * holders(traits.givers) + output * holders(traits.takers));
  }

  // The most that a rank stages in one step.
  size_t step_bytes;

  // From this size on, each rank reduces one slice and the results are gathered.
  size_t slice_from_bytes;

  // From this size on, shared buffers are read in place. Below it, the extra steps that keep them
  // safe from their owners cost more than staging does.
  size_t zero_copy_from_bytes = 32 * kKiB;
  size_t all_reduce_zero_copy_from_bytes = zero_copy_from_bytes;

  // An output this large is written around the caches, if the buffers of all ranks together are
  // too large to stay in the last-level cache. Ranks need not agree on these two.
  size_t stream_from_bytes = 2 * kMiB;
  size_t cached_bytes = 64 * kMiB;

  // When data goes only to or from a root, nothing overlaps the first chunk's staging or the last
  // one's reading. So a call is cut into about eight chunks, but into none smaller than this.
  size_t one_way_step_bytes = kNever;

  // When two cores of an AMD processor share no cache, a store to a line that the other has read
  // takes several times as long as moving the line does. There are two ways around that, each used
  // from a size on. Ranks need not agree on them.
  //
  // Data with one reader is claimed: the reader stores to each line that it has read. The lines
  // then move whole between the cores, and the sender has no shared copy to invalidate.
  size_t claim_from_bytes = kNever;
  // Data with several readers is staged around the caches, and read from memory.
  size_t stream_staging_from_bytes = kNever;

  // From this size on, a step's copies and its reduction take turns. Each turn of a reduction costs
  // a call of the kernel, so it has this many bytes, or twice as many when the data is in cache and
  // there is less waiting to hide.
  size_t interleave_from_bytes = kNever;
  size_t reduction_turn_bytes = kKiB;

  // From this size on, a call uses its executor. Waking threads takes some microseconds at every
  // step, so the steps are as large as can be, and each task has about `task_bytes` to read.
  size_t threads_from_bytes = kMiB;
  size_t threaded_step_bytes = Slot::kDataBytes;
  size_t task_bytes = 128 * kKiB;

  // For tests: replaces the number of cores that a rank has to itself, unless it is 0.
  int cores = 0;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_TUNING_H_
