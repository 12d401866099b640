// Finds ranks whose buffers overlap in shared memory so that one would damage another's. They may
// pass the very same memory where the data is the same.

#ifndef SHOAL_COLLECTIVES_OVERLAP_H_
#define SHOAL_COLLECTIVES_OVERLAP_H_

#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "allocator/placement.h"
#include "collectives/call.h"
#include "rendezvous/rank_names.h"

namespace shoal {

// Where a buffer lies, in Shoal's memory. Empty if it is private or a list.
struct Extent {
  Placement placement;
  uint64_t bytes = 0;
};

struct Extents {
  // This rank's.
  static Extents Of(const Call& call) {
    const auto locate = [](const Parts& parts) {
      if (parts.listed || parts.whole.count == 0) return Extent();
      const std::optional<Placement> placement = Locate(parts.whole.data, parts.whole.bytes());
      return placement ? Extent{*placement, parts.whole.bytes()} : Extent();
    };
    const Collective& c = call.collective();
    const bool gives = call.Gives(call.rank());
    const Extent input = gives ? locate(c.input) : Extent();
    if (!call.Takes(call.rank())) return {input, {}};
    const bool same = gives && call.traits().uniform() && c.input.whole.data == c.output.whole.data;
    return {input, same ? input : locate(c.output)};
  }

  bool empty() const { return input.bytes == 0 && output.bytes == 0; }

  Extent input;
  Extent output;
};

inline bool Intersect(const Extent& a, const Extent& b) {
  return a.bytes > 0 && b.bytes > 0 && a.placement.segment == b.placement.segment &&
         a.placement.offset < b.placement.offset + b.bytes &&
         b.placement.offset < a.placement.offset + a.bytes;
}

inline bool Coincide(const Extent& a, const Extent& b) {
  return Intersect(a, b) && a.placement.offset == b.placement.offset && a.bytes == b.bytes;
}

// `of(rank)` gives each rank's extents in a call on which they agree, or null if it has none here.
absl::Status CheckOverlap(const Call& call, const RankNames& names,
                          absl::FunctionRef<const Extents*(int)> of);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_OVERLAP_H_
