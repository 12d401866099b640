#include "collectives/shm/ranges.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace shoal::shm {

void StreamInto(Bytes to, const std::byte* from) {
#ifdef __x86_64__
  if (to.size() < 4 * kCacheLine || to.data() == from) return CopyInto(to, from);
  const size_t begin = -reinterpret_cast<uintptr_t>(to.data()) % kCacheLine;
  const size_t end = to.size() - (to.size() - begin) % kCacheLine;
  CopyInto(to.first(begin), from);
#pragma GCC unroll 4
  for (size_t at = begin; at < end; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to.data() + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
  CopyInto(to.subspan(end), from + end);
  _mm_sfence();  // Such stores are not ordered by a later release.
#else
  CopyInto(to, from);
#endif
}

}  // namespace shoal::shm
