#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_REDUCTION_FLOW_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_REDUCTION_FLOW_H_

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/hierarchical/links.h"
#include "collectives/hierarchical/pipeline.h"
#include "collectives/hierarchical/split_reducer.h"

namespace shoal::hierarchical {

// all_reduce, reduce and reduce_scatter. In the first exchange each leader gets every machine's
// rows of its own slice, which it reduces; in the second it sends the result to those that want it.
// In a reduce_scatter, a block is a piece of every part, and a machine's slice is its own ranks'
// pieces, so there is no second exchange.
class ReductionFlow final : public Flow {
 public:
  // `reducer` has begun `call`, and `longest` is the agreed size of its largest part.
  ReductionFlow(const Call& call, size_t longest, size_t block_bytes, Links& links,
                SplitReducer& reducer);

  size_t blocks() const override { return blocks_; }
  absl::Status Up(Block& block) override;
  void Across(Block& block) override;
  absl::Status Down(Block& block) override;

 private:
  Bytes InputPiece(const Block& block, int receiver) const {
    return Piece(call_.InputFor(receiver), block.index, piece_bytes_);
  }
  Bytes OutputPiece(const Block& block) const {
    return Piece(call_.OutputFrom(call_.rank()), block.index, piece_bytes_);
  }

  bool Wants(int machine) const;
  Bytes Cut(Block& block) const;
  Bytes Pack(Block& block) const;
  Bytes Slice(const Block& block, Bytes whole, int machine, size_t element_bytes) const;

  const Call& call_;
  Links& links_;
  SplitReducer& reducer_;
  const Topology& topology_;
  const bool scatters_;
  const size_t element_bytes_;
  size_t piece_bytes_;  // Of each part, in one block.
  size_t blocks_;
  std::vector<size_t> first_rows_;  // Where each machine's rows begin among the incoming ones.
  std::vector<Buffer> parts_;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_REDUCTION_FLOW_H_
