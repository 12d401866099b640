#include "collectives/overlap.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/status.h"

namespace shoal {
namespace {

// So that the check of a group of up to this size allocates nothing.
constexpr size_t kInlineRanks = 32;

// A rank that has passed shared memory.
struct Placed {
  int rank;
  const Extents* extents;
};

Extent PartOf(Extent extent, bool per_rank, int rank, int size) {
  if (per_rank) {
    extent.bytes /= size;
    extent.placement.offset += rank * extent.bytes;
  }
  return extent;
}

// Whether `writer`'s output would damage the output or the input of `other`.
bool OutputsClash(const Call& call, const Extents& writer, const Extents& other) {
  return Intersect(writer.output, other.output) &&
         (!call.traits().same_output || !Coincide(writer.output, other.output));
}

bool InputClashes(const Call& call, Placed writer, Placed other) {
  const OperationTraits& traits = call.traits();
  const Extent& output = writer.extents->output;
  const Extent& input = other.extents->input;
  return Intersect(output, input) &&
         ((traits.input_per_rank && traits.output_per_rank) ||
          !Coincide(PartOf(output, traits.output_per_rank, other.rank, call.size()),
                    PartOf(input, traits.input_per_rank, writer.rank, call.size())));
}

[[gnu::cold]] absl::Status ClashError(const RankNames& names, int writer, int other, bool outputs) {
  return Failure{
      .kind = Failure::Kind::kDisagreement,
      .ranks = names.Global({std::min(writer, other), std::max(writer, other)}),
      .text = absl::StrCat(
          "the output of ", names[writer], " would overlap the ", outputs ? "output" : "input",
          " of ", names[other],
          " in shared memory, with other values. Pass separate memory, or the very same")}
      .ToStatus();
}

// One rank's input or output.
struct Side {
  const Extent* extent;
  bool output;
  Placed owner;

  auto place() const {
    return std::tie(extent->placement.segment, extent->placement.offset, extent->bytes, output);
  }
};

// In order of their places. Whether two sides clash depends on their ranks only in which part of a
// buffer is whose. So if any rank that has passed the same memory clashes, one of the first three
// does, and the rest are left out.
absl::InlinedVector<Side, 2 * kInlineRanks> SortedSides(absl::Span<const Placed> ranks) {
  absl::InlinedVector<Side, 2 * kInlineRanks> sides;
  for (const Placed& owner : ranks) {
    if (owner.extents->input.bytes > 0) sides.push_back({&owner.extents->input, false, owner});
    if (owner.extents->output.bytes > 0) sides.push_back({&owner.extents->output, true, owner});
  }
  std::ranges::sort(sides, [](const Side& a, const Side& b) {
    const auto order = a.place() <=> b.place();
    return order != 0 ? order < 0 : a.owner.rank < b.owner.rank;
  });
  size_t kept = 0;
  for (const Side& side : sides) {
    if (kept < 3 || sides[kept - 3].place() != side.place()) sides[kept++] = side;
  }
  sides.erase(sides.begin() + static_cast<ptrdiff_t>(kept), sides.end());
  return sides;
}

// Calls `check` for enough pairs of ranks to find a clash and a shared buffer if there is one. Each
// side meets the earlier ones that reach it, of which there are few unless they clash.
absl::Status ForSuspectPairs(absl::Span<const Placed> ranks,
                             absl::FunctionRef<absl::Status(Placed, Placed)> check) {
  absl::InlinedVector<Side, kInlineRanks> inputs;
  absl::InlinedVector<Side, kInlineRanks> outputs;
  for (const Side& side : SortedSides(ranks)) {
    const auto meet = [&](auto& earlier, bool all) -> absl::Status {
      for (size_t i = earlier.size(); i-- > 0;) {
        if (!Intersect(*earlier[i].extent, *side.extent)) {  // Nor will it reach any later side.
          earlier[i] = earlier.back();
          earlier.pop_back();
        } else if (earlier[i].owner.rank != side.owner.rank) {
          SHOAL_RETURN_IF_ERROR(check(earlier[i].owner, side.owner));
          if (!all) break;
        }
      }
      return absl::OkStatus();
    };
    SHOAL_RETURN_IF_ERROR(meet(outputs, true));
    SHOAL_RETURN_IF_ERROR(meet(inputs, side.output));  // Inputs never clash with each other.
    (side.output ? outputs : inputs).push_back(side);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> CheckOverlap(const Call& call, const RankNames& names,
                                  absl::FunctionRef<const Extents*(int)> of) {
  absl::InlinedVector<Placed, kInlineRanks> ranks;
  bool shared = false;
  for (int rank = 0; rank < call.size(); ++rank) {
    const Extents* extents = of(rank);
    if (extents == nullptr) continue;
    ranks.push_back({rank, extents});
    shared = shared || extents->shared_list != 0;
  }
  if (ranks.size() < 2) return false;

  const auto check_writer = [&](Placed writer, Placed other) {
    const Extents& own = *writer.extents;
    const Extents& theirs = *other.extents;
    shared = shared || Intersect(own.input, theirs.input) || Intersect(own.output, theirs.input) ||
             Intersect(own.output, theirs.output);
    const bool outputs = OutputsClash(call, own, theirs);
    if (!outputs && !InputClashes(call, writer, other)) return absl::OkStatus();
    return ClashError(names, writer.rank, other.rank, outputs);
  };
  const auto check = [&](Placed a, Placed b) {
    if (a.rank > b.rank) std::swap(a, b);
    SHOAL_RETURN_IF_ERROR(check_writer(a, b));
    return check_writer(b, a);
  };
  // Two ranks are one pair, which needs no search.
  SHOAL_RETURN_IF_ERROR(ranks.size() == 2 ? check(ranks[0], ranks[1])
                                          : ForSuspectPairs(ranks, check));
  return shared;
}

}  // namespace shoal
