#ifndef SHOAL_ALLOCATOR_BLOCK_H_
#define SHOAL_ALLOCATOR_BLOCK_H_

#include <cstddef>
#include <memory>

#include "base/gpu_index.h"

namespace shoal {

// Memory that other processes can map. It is aligned to 256 bytes, and holds anything at first.
struct Block {
  std::byte* data;
  size_t size;
  int gpu = kNoGpu;  // The one that it is on.
};

// Keeps a block valid. Any thread may drop it, also in a forked child or while the process exits.
using BlockRef = std::shared_ptr<const Block>;

}  // namespace shoal

#endif  // SHOAL_ALLOCATOR_BLOCK_H_
