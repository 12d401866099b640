#include "collectives/hierarchical/reduction_flow.h"

#include <algorithm>

#include "base/status.h"

namespace shoal::hierarchical {
namespace {

enum Room : uint8_t { kPacked, kOwn, kIncoming, kResult };

}  // namespace

ReductionFlow::ReductionFlow(const Call& call, size_t longest, size_t block_bytes, Links& links,
                             SplitReducer& reducer)
    : call_(call),
      links_(links),
      reducer_(reducer),
      topology_(links.topology()),
      scatters_(call.traits().input_per_rank),
      element_bytes_(SizeOf(call.dtype())),
      first_rows_(1) {
  const size_t count = block_bytes / reducer.MostBytes(scatters_ ? call.size() : 1);
  piece_bytes_ = std::max<size_t>(count, 1) * element_bytes_;
  blocks_ = CountPieces(longest, piece_bytes_);
  for (int machine = 0; machine < topology_.machines(); ++machine) {
    first_rows_.push_back(first_rows_.back() +
                          (machine == topology_.home() ? 0 : reducer.Rows(machine)));
  }
}

bool ReductionFlow::Wants(int machine) const {
  return !call_.traits().rooted() || topology_.MachineOf(call_.collective().root) == machine;
}

Bytes ReductionFlow::Slice(const Block& block, Bytes whole, int machine,
                           size_t element_bytes) const {
  return whole.subspan(block.cuts[machine] * element_bytes,
                       (block.cuts[machine + 1] - block.cuts[machine]) * element_bytes);
}

// Both set the block's cuts, in elements, and return this rank's input for it.
Bytes ReductionFlow::Cut(Block& block) const {
  const Bytes input =
      InputPiece(block, call_.traits().rooted() ? call_.collective().root : call_.rank());
  for (int machine = 1; machine <= topology_.machines(); ++machine) {
    block.cuts.push_back(input.size() / element_bytes_ * machine / topology_.machines());
  }
  return input;
}

Bytes ReductionFlow::Pack(Block& block) const {
  const Bytes packed = block.scratch[kPacked].Get(piece_bytes_ * call_.size());
  size_t bytes = 0;
  for (int machine = 0; machine < topology_.machines(); ++machine) {
    for (const int receiver : topology_.ranks(machine)) {
      const Bytes piece = InputPiece(block, receiver);
      Copy(piece, packed.data() + bytes);
      bytes += piece.size();
    }
    block.cuts.push_back(bytes / element_bytes_);
  }
  return packed.first(bytes);
}

absl::Status ReductionFlow::Up(Block& block) {
  block.cuts.assign(1, 0);
  const Bytes input = scatters_ ? Pack(block) : Cut(block);
  if (!topology_.leads()) return reducer_.Collect(input, {}).status();

  const int home = topology_.home();
  const size_t slice_bytes = reducer_.RowBytes(block.cuts[home + 1] - block.cuts[home]);
  block.incoming = block.scratch[kIncoming].Get(first_rows_.back() * slice_bytes);
  for (const int machine : topology_.others()) {
    for (size_t row = first_rows_[machine]; row < first_rows_[machine + 1]; ++row) {
      block.awaited_across.push_back(
          links_.Receive(machine, Tag::kFirstExchange, Piece(block.incoming, row, slice_bytes)));
    }
  }

  const size_t row_bytes = reducer_.RowBytes(block.cuts.back());
  const size_t rows = reducer_.Rows(home);
  SHOAL_ASSIGN_OR_RETURN(block.own,
                         reducer_.Collect(input, block.scratch[kOwn].Get(rows * row_bytes)));
  // A slice of the result can't arrive before that slice of the input, which may be the same
  // memory, has been sent.
  block.result = call_.traits().reduces_to_all() ? OutputPiece(block)
                                                 : block.scratch[kResult].Get(input.size());
  for (const int machine : topology_.others()) {
    for (size_t row = 0; row < rows; ++row) {
      block.awaited_down.push_back(links_.Send(
          machine, Tag::kFirstExchange,
          Slice(block, Piece(block.own, row, row_bytes), machine, reducer_.RowBytes(1))));
    }
    if (scatters_ || !Wants(home)) continue;
    block.awaited_down.push_back(links_.Receive(
        machine, Tag::kSecondExchange, Slice(block, block.result, machine, element_bytes_)));
  }
  return absl::OkStatus();
}

void ReductionFlow::Across(Block& block) {
  if (!topology_.leads()) return;
  const int home = topology_.home();
  const Bytes own = Slice(block, block.own, home, reducer_.RowBytes(1));
  const Bytes result = Slice(block, block.result, home, element_bytes_);
  reducer_.Finish(
      [&](int machine) {
        return machine == home ? own.data()
                               : block.incoming.data() + first_rows_[machine] * own.size();
      },
      reducer_.RowBytes(block.cuts.back()), result);
  for (const int machine : topology_.others()) {
    if (scatters_ || !Wants(machine)) continue;
    block.awaited_down.push_back(links_.Send(machine, Tag::kSecondExchange, result));
  }
}

absl::Status ReductionFlow::Down(Block& block) {
  const Buffer output = BufferOf(OutputPiece(block));
  if (call_.traits().reduces_to_all()) {
    return links_.Locally(Broadcast(output, 0));
  }
  if (!Wants(topology_.home())) return absl::OkStatus();
  parts_.clear();
  if (topology_.leads()) {
    size_t offset = scatters_ ? block.cuts[topology_.home()] * element_bytes_ : 0;
    for (const int receiver : topology_.neighbours()) {
      parts_.push_back(BufferOf(block.result.subspan(offset, InputPiece(block, receiver).size())));
      offset += parts_.back().count;
    }
  }
  return links_.Locally(Scatter(parts_, output, 0));
}

}  // namespace shoal::hierarchical
