// The collectives that bring the same bytes to every rank, and so to each machine only once.

#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_COPY_FLOWS_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_COPY_FLOWS_H_

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/hierarchical/links.h"
#include "collectives/hierarchical/pipeline.h"

namespace shoal::hierarchical {

// The root's machine sends each of the others one slice, and they pass those among themselves. So
// no machine sends or receives the data more than once. Leaders use their outputs as staging.
class BroadcastFlow final : public Flow {
 public:
  BroadcastFlow(const Call& call, size_t block_bytes, Links& links);

  size_t blocks() const override { return CountPieces(call_.longest(), block_bytes_); }
  absl::Status Up(Block& block) override;
  void Across(Block& block) override;
  absl::Status Down(Block& block) override;

 private:
  Bytes Slice(const Block& block, int machine) const;

  const Call& call_;
  const size_t block_bytes_;
  Links& links_;
  const Topology& topology_;
  const int root_;
  const int source_;  // The root's machine.
};

// A block is a piece of every part, and a machine's slice is its own ranks' pieces, which its
// leader sends to every other.
class AllGatherFlow final : public Flow {
 public:
  // `longest` is the size of the largest part.
  AllGatherFlow(const Call& call, size_t longest, size_t block_bytes, Links& links);

  size_t blocks() const override { return CountPieces(longest_, piece_bytes_); }
  absl::Status Up(Block& block) override;
  void Across(Block& /*block*/) override {}
  absl::Status Down(Block& block) override;

 private:
  Bytes OutputPiece(const Block& block, int sender) const {
    return Piece(call_.OutputFrom(sender), block.index, piece_bytes_);
  }

  const Call& call_;
  const size_t longest_;
  const size_t piece_bytes_;
  Links& links_;
  const Topology& topology_;
  std::vector<Buffer> parts_;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_COPY_FLOWS_H_
