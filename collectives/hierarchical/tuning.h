// The sizes at which the route between machines changes its ways.

#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_TUNING_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_TUNING_H_

#include <algorithm>
#include <cstddef>

namespace shoal::hierarchical {

// Must be the same on all ranks.
struct Tuning {
  static Tuning For(size_t machines) {
    // A block is cut into a message for each machine, and a message of under 64 KiB costs more in
    // system calls and wake-ups than in bytes.
    return {.block_bytes = std::clamp(machines * (64 << 10), size_t{1} << 20, size_t{4} << 20),
            .eager_bytes = (size_t{128} << 10) / std::max<size_t>(machines - 1, 1)};
  }

  // How much of a call of `bytes` goes through one step of the pipeline at a time. Four blocks are
  // enough to overlap the steps, and each more makes the leaders wait for each other once more.
  size_t BlockFor(size_t bytes) const {
    return std::clamp(bytes / 4 + 64, block_bytes, 4 * block_bytes) / 64 * 64;
  }

  // The smallest block.
  size_t block_bytes;

  // Up to this size, a leader sends an all_reduce's data whole to every other, with the
  // signatures. That saves two exchanges, and sends more.
  size_t eager_bytes;

  // Whether every reduction sends each rank's own operands, as those do that can't be finished
  // from the machines' partial results. The one choice here that changes bits: they are then those
  // of a single machine.
  bool rank_order = false;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_TUNING_H_
