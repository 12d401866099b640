// Cutting and copying ranges of bytes.

#ifndef SHOAL_COLLECTIVES_SHM_RANGES_H_
#define SHOAL_COLLECTIVES_SHM_RANGES_H_

#include <algorithm>
#include <cstddef>
#include <cstring>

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

// Unlike memcpy, these take empty ranges at null, and a range copied onto itself.
inline void CopyInto(Bytes to, const std::byte* from) {
  if (!to.empty() && to.data() != from) std::memcpy(to.data(), from, to.size());
}
inline void CopyFrom(Bytes from, std::byte* to) { CopyInto({to, from.size()}, from.data()); }

// CopyInto with stores that bypass the caches, which spares reading the lines first. Meanwhile
// it fetches what lies `ahead` bytes further on in the source, unless that is 0.
void StreamInto(Bytes to, const std::byte* from, size_t ahead);

inline void CopyOrStream(bool stream, Bytes to, const std::byte* from, size_t ahead = 0) {
  stream ? StreamInto(to, from, ahead) : CopyInto(to, from);
}

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_RANGES_H_
