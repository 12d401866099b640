// Copies that take account of where their cache lines are, and of where they will be needed next.

#ifndef SHOAL_COLLECTIVES_SHM_COPY_H_
#define SHOAL_COLLECTIVES_SHM_COPY_H_

#include <cstddef>
#include <cstring>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/group/layout.h"
#include "collectives/shm/ranges.h"

namespace shoal::shm {

// Unlike memcpy, it may be empty and at null, or copy a range onto itself.
struct Copy {
  Copy Part(size_t offset, size_t length) const {
    const Bytes part = Window(to, offset, length);
    return {part, part.empty() ? nullptr : from + offset, streams, claims};
  }

  void Run() const {
    if (to.empty() || to.data() == from) return;
    if (streams || claims) return RunInVectors();
    std::memcpy(to.data(), from, to.size());
  }

  void RunInVectors() const;

  Bytes to;
  const std::byte* from = nullptr;

  // Its stores bypass the caches, which spares reading the destination's lines first.
  bool streams = false;

  // It stores to each line of the source after reading it, which destroys the source. See
  // Tuning::claim_from_bytes.
  bool claims = false;
};

// What Copy::claims does, for `bytes` that a reduction has read at `offset` in each peer's source.
template <typename SourceOf>
void ClaimSources(const SourceOf& source_of, int rank, int size, size_t offset, size_t bytes) {
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    auto* const source = const_cast<std::byte*>(source_of(peer)) + offset;
    for (size_t line = 0; line + kCacheLine <= bytes; line += kCacheLine) source[line] = {};
  }
}

// A processor's own prefetching stops at the end of each page, and follows few streams at once.
inline constexpr size_t kPrefetchDistance = 8 * kCacheLine;

// Starts to load what comes kPrefetchDistance after the first `bytes` of `from`, if `from` has it.
inline void PrefetchAhead(absl::Span<const std::byte> from, size_t bytes) {
  if (from.size() < kPrefetchDistance + bytes) return;
#pragma GCC unroll 4
  for (size_t line = 0; line < bytes; line += kCacheLine) {
    __builtin_prefetch(from.data() + kPrefetchDistance + line);
  }
}

inline constexpr size_t kMostInterleavedCopies = 8;

struct Turns {
  static constexpr size_t kCopyBytes = 4 * kCacheLine;

  size_t reduction_bytes;  // A multiple of kCopyBytes.
  bool prefetches;         // The sources of the copies.
};

// Runs `copies`, and `reduce(offset, bytes)` over the first `reduced_bytes`, by short turns. A core
// then waits for a peer's cache and for memory at once, and not for one after the other. At any one
// offset the reduction still comes first, and the copies follow in their order. No copy may be onto
// itself, and `copies` is used up.
void Interleave(Turns turns, size_t reduced_bytes, absl::FunctionRef<void(size_t, size_t)> reduce,
                absl::Span<Copy> copies);

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_COPY_H_
