#include "collectives/shm/copy.h"

#include <algorithm>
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
  HWY_UNROLL(4)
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

HWY_INLINE void CopyLines(const Copy& how, std::byte* to, const std::byte* from, size_t bytes) {
  if (how.streams) {
    how.claims ? CopyLines<true, true>(to, from, bytes) : CopyLines<true, false>(to, from, bytes);
  } else {
    how.claims ? CopyLines<false, true>(to, from, bytes) : CopyLines<false, false>(to, from, bytes);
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
  CopyLines(copy, to + begin, copy.from + begin, lines);
  if (HWY_UNLIKELY(tail != 0)) std::memcpy(to + end - tail, copy.from + end - tail, tail);
}

void CopyAll(const Copy& copy) {
  CopyBetween(copy, 0, copy.to.size());
  if (copy.streams) hwy::FlushStream();  // A later release does not order such stores.
}

// One turn of a copy whose destination begins a line, which leaves `copy` as what remains of it.
HWY_INLINE void TakeTurn(Copy& copy, bool prefetches) {
  std::byte* const to = copy.to.data();
  const std::byte* const from = copy.from;
  const size_t left = copy.to.size();
  if (HWY_UNLIKELY(left < Turns::kCopyBytes)) {
    if (left > 0) CopyBetween(copy, 0, left);
    copy.to = {};
    return;
  }
  if (prefetches) PrefetchAhead({from, left}, Turns::kCopyBytes);
  CopyLines(copy, to, from, Turns::kCopyBytes);
  copy.to = {to + Turns::kCopyBytes, left - Turns::kCopyBytes};
  copy.from = from + Turns::kCopyBytes;
}

// Each copy stops where a line of its destination ends. So that this never takes it past an
// earlier one, each runs a line behind the one before.
void InterleaveAll(Turns turns, size_t reduced_bytes,
                   absl::FunctionRef<void(size_t, size_t)> reduce, absl::Span<Copy> copies) {
  constexpr size_t kLead = kMostInterleavedCopies * kCacheLine;
  size_t reduced = std::min(kLead, reduced_bytes);
  if (reduced > 0) reduce(0, reduced);
  size_t longest = reduced_bytes;
  size_t lead = kLead;
  for (Copy& copy : copies) {
    longest = std::max(longest, copy.to.size());
    const size_t start = std::min(lead - OffsetInLine(copy.to.data()), copy.to.size());
    CopyBetween(copy, 0, start);
    copy = copy.Part(start, SIZE_MAX);
    lead -= kCacheLine;
  }
  for (size_t done = 0; done < longest; done += Turns::kCopyBytes) {
    if (reduced < std::min(done + kLead + Turns::kCopyBytes, reduced_bytes)) {
      const size_t bytes = std::min(turns.reduction_bytes, reduced_bytes - reduced);
      reduce(reduced, bytes);
      reduced += bytes;
    }
    for (Copy& copy : copies) TakeTurn(copy, turns.prefetches);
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

void Interleave(Turns turns, size_t reduced_bytes, absl::FunctionRef<void(size_t, size_t)> reduce,
                absl::Span<Copy> copies) {
  HWY_DYNAMIC_DISPATCH(InterleaveAll)(turns, reduced_bytes, reduce, copies);
}

}  // namespace shoal::shm
#endif  // HWY_ONCE
