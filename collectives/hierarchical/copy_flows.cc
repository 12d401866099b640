#include "collectives/hierarchical/copy_flows.h"

#include <algorithm>

#include "base/status.h"

namespace shoal::hierarchical {

BroadcastFlow::BroadcastFlow(const Call& call, size_t block_bytes, Links& links)
    : call_(call),
      block_bytes_(block_bytes),
      links_(links),
      topology_(links.topology()),
      root_(call.collective().root),
      source_(topology_.MachineOf(root_)) {}

Bytes BroadcastFlow::Slice(const Block& block, int machine) const {
  // A small block stays whole for one machine to pass on, rather than make a message for each pair.
  constexpr size_t kSmallestShare = 32;
  const size_t even = CountPieces(block.result.size(), topology_.machines() - 1);
  return Piece(block.result, machine - (machine > source_ ? 1 : 0),
               std::max(even, block_bytes_ / kSmallestShare / topology_.machines()));
}

absl::Status BroadcastFlow::Up(Block& block) {
  const int home = topology_.home();
  block.result = Piece(call_.OutputFrom(root_), block.index, block_bytes_);
  if (home == source_) {
    const Bytes input = Piece(call_.InputFor(root_), block.index, block_bytes_);
    SHOAL_RETURN_IF_ERROR(links_.Locally({.operation = Operation::kBroadcast,
                                          .input = BufferOf(input),
                                          .output = BufferOf(block.result),
                                          .root = topology_.IndexOf(root_)}));
  }
  if (!topology_.leads()) return absl::OkStatus();
  for (const int machine : topology_.others()) {
    if (home == source_) {
      block.awaited_down.push_back(
          links_.Send(machine, Tag::kFirstExchange, Slice(block, machine)));
    } else if (machine == source_) {
      block.awaited_across.push_back(
          links_.Receive(machine, Tag::kFirstExchange, Slice(block, home)));
    } else {
      block.awaited_down.push_back(
          links_.Receive(machine, Tag::kSecondExchange, Slice(block, machine)));
    }
  }
  return absl::OkStatus();
}

void BroadcastFlow::Across(Block& block) {
  const int home = topology_.home();
  if (!topology_.leads() || home == source_) return;
  for (const int machine : topology_.others()) {
    if (machine == source_) continue;
    block.awaited_down.push_back(links_.Send(machine, Tag::kSecondExchange, Slice(block, home)));
  }
}

absl::Status BroadcastFlow::Down(Block& block) {
  if (topology_.home() != source_) return links_.Locally(Broadcast(BufferOf(block.result), 0));
  // Ranks may pass the very same memory, so none has it back until the leader has sent it.
  return links_.Locally(Barrier());
}

AllGatherFlow::AllGatherFlow(const Call& call, size_t longest, size_t block_bytes, Links& links)
    : call_(call),
      longest_(longest),
      piece_bytes_(std::max<size_t>(block_bytes / call.size(), 1)),
      links_(links),
      topology_(links.topology()) {}

absl::Status AllGatherFlow::Up(Block& block) {
  const Bytes room = block.scratch[0].Get(piece_bytes_ * call_.size());
  size_t bytes = 0;
  block.cuts.assign(1, 0);
  parts_.clear();
  for (int machine = 0; machine < topology_.machines(); ++machine) {
    for (const int sender : topology_.ranks(machine)) {
      const Bytes piece = room.subspan(bytes, OutputPiece(block, sender).size());
      if (machine == topology_.home()) parts_.push_back(BufferOf(piece));
      bytes += piece.size();
    }
    block.cuts.push_back(bytes);
  }
  block.result = room.first(bytes);

  const Bytes input = Piece(call_.InputFor(call_.rank()), block.index, piece_bytes_);
  SHOAL_RETURN_IF_ERROR(links_.Locally(Gather(BufferOf(input), parts_, 0)));
  if (!topology_.leads()) return absl::OkStatus();
  const auto slice = [&](int machine) {
    return room.subspan(block.cuts[machine], block.cuts[machine + 1] - block.cuts[machine]);
  };
  for (const int machine : topology_.others()) {
    block.awaited_down.push_back(links_.Receive(machine, Tag::kFirstExchange, slice(machine)));
    block.awaited_down.push_back(
        links_.Send(machine, Tag::kFirstExchange, slice(topology_.home())));
  }
  return absl::OkStatus();
}

absl::Status AllGatherFlow::Down(Block& block) {
  SHOAL_RETURN_IF_ERROR(links_.Locally(Broadcast(BufferOf(block.result), 0)));
  size_t offset = 0;
  for (int machine = 0; machine < topology_.machines(); ++machine) {
    for (const int sender : topology_.ranks(machine)) {
      const Bytes output = OutputPiece(block, sender);
      Copy(block.result.subspan(offset, output.size()), output.data());
      offset += output.size();
    }
  }
  return absl::OkStatus();
}

}  // namespace shoal::hierarchical
