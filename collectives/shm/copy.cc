#include "collectives/shm/copy.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "collectives/group/layout.h"

// The same targets as the reductions have.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_BROKEN_EMU128 1
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/shm/copy.cc"
#include "hwy/foreach_target.h"
// The rest must follow foreach_target.h.
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::shm::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// `to` and `bytes` are multiples of a line.
template <bool kStreams, bool kClaims>
HWY_INLINE void CopyLines(std::byte* to, const std::byte* from, size_t bytes) {
  for (size_t line = 0; line < bytes; line += kCacheLine) {
#if HWY_TARGET == HWY_SCALAR
    std::memcpy(to + line, from + line, kCacheLine);
#else
    const hn::ScalableTag<uint8_t> d;
    HWY_UNROLL(4)
    for (size_t i = 0; i < kCacheLine; i += hn::MaxLanes(d)) {
      const auto vector = hn::LoadU(d, reinterpret_cast<const uint8_t*>(from + line + i));
      auto* const place = reinterpret_cast<uint8_t*>(to + line + i);
      kStreams ? hn::Stream(vector, d, place) : hn::Store(vector, d, place);
    }
#endif
    if (kClaims) const_cast<std::byte*>(from)[line] = {};
  }
}

HWY_INLINE size_t OffsetInLine(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) % kCacheLine;
}

HWY_INLINE void CopyBetween(const Copy& copy, size_t begin, size_t end) {
  std::byte* const to = copy.to.data();
  if (const size_t into = OffsetInLine(to + begin); HWY_UNLIKELY(into != 0)) {
    const size_t head = std::min(kCacheLine - into, end - begin);
    std::memcpy(to + begin, copy.from + begin, head);
    begin += head;
  }
  const size_t tail = (end - begin) % kCacheLine;
  const size_t lines = end - begin - tail;
  if (copy.streams) {
    copy.claims ? CopyLines<true, true>(to + begin, copy.from + begin, lines)
                : CopyLines<true, false>(to + begin, copy.from + begin, lines);
  } else {
    copy.claims ? CopyLines<false, true>(to + begin, copy.from + begin, lines)
                : CopyLines<false, false>(to + begin, copy.from + begin, lines);
  }
  if (HWY_UNLIKELY(tail != 0)) std::memcpy(to + end - tail, copy.from + end - tail, tail);
}

void CopyAll(const Copy& copy) {
  CopyBetween(copy, 0, copy.to.size());
  if (copy.streams) hwy::FlushStream();  // A later release does not order such stores.
}

// Each copy stops where a line of its destination ends. So that this never takes it past an
// earlier one, each runs a line behind the one before.
void InterleaveAll(size_t turn_bytes, size_t reduced_bytes,
                   absl::FunctionRef<void(size_t, size_t)> reduce, absl::Span<const Copy> copies) {
  constexpr size_t kLead = kMostInterleavedCopies * kCacheLine;
  size_t longest = reduced_bytes;
  for (const Copy& copy : copies) longest = std::max(longest, copy.to.size());
  size_t reduced = 0;
  std::array<size_t, kMostInterleavedCopies> copied = {};
  for (size_t edge = turn_bytes; edge < longest + turn_bytes; edge += turn_bytes) {
    if (const size_t end = std::min(edge + kLead, reduced_bytes); reduced < end) {
      reduce(reduced, end - reduced);
      reduced = end;
    }
    for (size_t i = 0; i < copies.size(); ++i) {
      const Bytes to = copies[i].to;
      const size_t end =
          std::min(edge + kLead - i * kCacheLine - OffsetInLine(to.data()), to.size());
      CopyBetween(copies[i], copied[i], end);
      copied[i] = end;
    }
  }
  if (std::ranges::any_of(copies, &Copy::streams)) hwy::FlushStream();
}

}  // namespace
}  // namespace shoal::shm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::shm {

HWY_EXPORT(CopyAll);
HWY_EXPORT(InterleaveAll);

void Copy::RunInVectors() const { HWY_DYNAMIC_DISPATCH(CopyAll)(*this); }

void Interleave(size_t turn_bytes, size_t reduced_bytes,
                absl::FunctionRef<void(size_t, size_t)> reduce, absl::Span<const Copy> copies) {
  HWY_DYNAMIC_DISPATCH(InterleaveAll)(turn_bytes, reduced_bytes, reduce, copies);
}

}  // namespace shoal::shm
#endif  // HWY_ONCE
