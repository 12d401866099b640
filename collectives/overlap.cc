#include "collectives/overlap.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/failure.h"

namespace shoal {
namespace {

Extent PartOf(Extent extent, bool per_rank, int rank, int size) {
  if (per_rank) {
    extent.bytes /= size;
    extent.placement.offset += rank * extent.bytes;
  }
  return extent;
}

}  // namespace

absl::StatusOr<bool> CheckOverlap(const Call& call, const RankNames& names,
                                  absl::FunctionRef<const Extents*(int)> of) {
  const OperationTraits& traits = call.traits();
  const int size = call.size();
  bool shared = false;
  for (int writer = 0; writer < size; ++writer) {
    const Extents* own = of(writer);
    if (own == nullptr) continue;
    for (int other = 0; other < size; ++other) {
      const Extents* theirs = other == writer ? nullptr : of(other);
      if (theirs == nullptr) continue;
      shared = shared || own->shared_list != 0 || Intersect(own->input, theirs->input) ||
               Intersect(own->output, theirs->input) || Intersect(own->output, theirs->output);
      const bool outputs_clash = Intersect(own->output, theirs->output) &&
                                 (!traits.same_output || !Coincide(own->output, theirs->output));
      const bool input_clashes =
          Intersect(own->output, theirs->input) &&
          ((traits.input_per_rank && traits.output_per_rank) ||
           !Coincide(PartOf(own->output, traits.output_per_rank, other, size),
                     PartOf(theirs->input, traits.input_per_rank, writer, size)));
      if (!outputs_clash && !input_clashes) continue;
      return Failure{
          .kind = Failure::Kind::kDisagreement,
          .ranks = names.Global({std::min(writer, other), std::max(writer, other)}),
          .text = absl::StrCat(
              "the output of ", names[writer], " would overlap the ",
              outputs_clash ? "output" : "input", " of ", names[other],
              " in shared memory, with other values. Pass separate memory, or the very same")}
          .ToStatus();
    }
  }
  return shared;
}

}  // namespace shoal
