#ifndef SHOAL_ALLOCATOR_MEMORY_H_
#define SHOAL_ALLOCATOR_MEMORY_H_

#include <compare>
#include <cstdint>

#include "base/gpu_index.h"

namespace shoal {

// A kind of memory. By default, ordinary host memory.
struct Memory {
  enum class Kind : uint8_t { kHost, kPinned, kGpu };

  static Memory OnGpu(int gpu) { return {Kind::kGpu, gpu}; }

  // Host memory that every GPU can copy at full speed. `gpu` is one that this process uses anyway.
  // To a process that imports it, it is ordinary.
  static Memory Pinned(int gpu) { return {Kind::kPinned, gpu}; }

  auto operator<=>(const Memory&) const = default;

  Kind kind = Kind::kHost;
  int gpu = kNoGpu;
};

}  // namespace shoal

#endif  // SHOAL_ALLOCATOR_MEMORY_H_
