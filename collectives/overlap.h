// Finds ranks whose buffers overlap in shared memory so that one would damage another's. They may
// pass the very same memory where the data is the same.

#ifndef SHOAL_COLLECTIVES_OVERLAP_H_
#define SHOAL_COLLECTIVES_OVERLAP_H_

#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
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
    Extents own;
    const auto locate = [&](const Parts& parts) {
      for (const Buffer& part : parts.buffers()) {
        if (part.count == 0) continue;
        const std::optional<Placement> placement = Locate(part.data, part.bytes());
        if (!placement) continue;
        if (!parts.listed) return Extent{*placement, part.bytes()};
        own.shared_list = 1;
        break;
      }
      return Extent();
    };
    const Collective& c = call.collective();
    const bool sends = call.Sends(call.rank());
    if (sends) own.input = locate(c.input);
    if (!call.Receives(call.rank())) return own;
    const bool same = sends && call.traits().uniform() && c.input.whole.data == c.output.whole.data;
    own.output = same ? own.input : locate(c.output);
    return own;
  }

  bool located() const { return input.bytes > 0 || output.bytes > 0; }
  bool empty() const { return !located() && shared_list == 0; }

  Extent input;
  Extent output;
  uint64_t shared_list = 0;  // 1 if a list has a part in Shoal's memory.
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
// True if two ranks may have passed the same memory. The call must then end with a barrier, or one
// rank could still be using that memory when the other has returned and goes on to change it.
// It takes n log n steps for n ranks.
absl::StatusOr<bool> CheckOverlap(const Call& call, const RankNames& names,
                                  absl::FunctionRef<const Extents*(int)> of);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_OVERLAP_H_
