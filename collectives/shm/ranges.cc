#include "collectives/shm/ranges.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace shoal::shm {

void StreamInto(Bytes to, const std::byte* from, [[maybe_unused]] size_t ahead) {
#ifdef __x86_64__
  if (to.size() < 4 * kCacheLine || to.data() == from) return CopyInto(to, from);
  const size_t begin = -reinterpret_cast<uintptr_t>(to.data()) % kCacheLine;
  const size_t end = to.size() - (to.size() - begin) % kCacheLine;
  CopyInto(to.first(begin), from);
  for (size_t line = begin; line < end; line += kCacheLine) {
    if (ahead != 0) __builtin_prefetch(from + line + ahead, 0, 2);
#pragma GCC unroll 4
    for (size_t i = 0; i < kCacheLine; i += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to.data() + line + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + line + i)));
    }
  }
  CopyInto(to.subspan(end), from + end);
  _mm_sfence();  // Such stores are not ordered by a later release.
#else
  CopyInto(to, from);
#endif
}

}  // namespace shoal::shm
