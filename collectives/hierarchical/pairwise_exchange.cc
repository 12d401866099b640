#include "collectives/hierarchical/pairwise_exchange.h"

#include <algorithm>

#include "base/status.h"

namespace shoal::hierarchical {

// Rounds do not overlap, so one takes the room of a whole pipeline.
PairwiseExchange::PairwiseExchange(Links& links, size_t block_bytes)
    : links_(links),
      topology_(links.topology()),
      piece_bytes_(std::max<size_t>(3 * block_bytes / topology_.size(), 1)) {
  for (const int machine : topology_.others()) {
    remote_.insert(remote_.end(), topology_.ranks(machine).begin(), topology_.ranks(machine).end());
  }
}

absl::Status PairwiseExchange::Run(const Call& call, size_t longest) {
  const Bytes outgoing = outgoing_.Get(remote_.size() * piece_bytes_);
  const Bytes incoming = incoming_.Get(remote_.size() * piece_bytes_);
  for (size_t round = 0; round < CountPieces(longest, piece_bytes_); ++round) {
    const auto input = [&](int peer) { return Piece(call.InputFor(peer), round, piece_bytes_); };
    const auto output = [&](int peer) { return Piece(call.OutputFrom(peer), round, piece_bytes_); };
    const auto arrival = [&](size_t i) {
      return incoming.subspan(i * piece_bytes_, output(remote_[i]).size());
    };
    for (size_t i = 0; i < remote_.size(); ++i) {
      const int peer = remote_[i];
      const Bytes staged = outgoing.subspan(i * piece_bytes_, input(peer).size());
      Copy(input(peer), staged.data());
      requests_.push_back(Request::Receive(links_.network(), peer, Tag::kPairwise, arrival(i)));
      requests_.push_back(Request::Send(links_.network(), peer, Tag::kPairwise, staged));
    }
    inputs_.clear();
    outputs_.clear();
    for (const int peer : topology_.neighbours()) {
      inputs_.push_back(BufferOf(input(peer)));
      outputs_.push_back(BufferOf(output(peer)));
    }
    SHOAL_RETURN_IF_ERROR(links_.Locally(AllToAll(inputs_, outputs_), /*awaited=*/true));
    SHOAL_RETURN_IF_ERROR(links_.AwaitRanks(requests_));
    for (size_t i = 0; i < remote_.size(); ++i) Copy(arrival(i), output(remote_[i]).data());
  }
  return absl::OkStatus();
}

}  // namespace shoal::hierarchical
