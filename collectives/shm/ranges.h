// Cutting ranges of bytes.

#ifndef SHOAL_COLLECTIVES_SHM_RANGES_H_
#define SHOAL_COLLECTIVES_SHM_RANGES_H_

#include <algorithm>
#include <cstddef>

#include "collectives/call.h"
#include "collectives/group/layout.h"

namespace shoal::shm {

// As much of [offset, offset + length) as `bytes` has.
inline Bytes Window(Bytes bytes, size_t offset, size_t length) {
  return bytes.subspan(std::min(offset, bytes.size()), length);
}

// Share `index` of `count` near-equal ones, cut at multiples of a cache line and so of any element.
inline Bytes Slice(Bytes bytes, int index, int count) {
  const size_t length = RoundUp((bytes.size() + count - 1) / count, kCacheLine);
  return Window(bytes, index * length, length);
}

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_RANGES_H_
