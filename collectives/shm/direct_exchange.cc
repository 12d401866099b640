#include "collectives/shm/direct_exchange.h"

#include <algorithm>

#include "collectives/shm/ranges.h"

namespace shoal::shm {

// The first chunks are packed by the size in the giver's own signature, as it stages them before
// it has seen any other.
template <typename SlotType>
auto* DirectExchange::ChunkIn(SlotType& slot, int taker) const {
  const size_t part = parts_ == 1 ? 0 : taker;
  const size_t longest = offset_ == 0 ? slot.signature.longest : chunk_bytes_;
  if (longest * parts_ <= Slot::kInlineBytes) return slot.inline_data.data() + part * longest;
  return slot.data.data() + part * std::min(RoundUp(longest, kCacheLine), chunk_bytes_);
}

bool DirectExchange::Continue(size_t longest) {
  if (call_.Takes(call_.rank())) call_.traits().reduces ? Reduce() : Copy();
  offset_ += chunk_bytes_;
  if (offset_ >= longest) return false;
  Stage();
  return true;
}

void DirectExchange::Stage() {
  const int rank = call_.rank();
  const auto stage = [&](int taker) {
    CopyFrom(Window(call_.InputFor(taker), offset_, chunk_bytes_),
             ChunkIn(lockstep_.next(), taker));
  };
  if (parts_ > 1) {
    for (int taker = 0; taker < parts_; ++taker) {
      if (taker != rank) stage(taker);
    }
  } else if (call_.traits().takers == Holders::kAll) {
    if (call_.size() > 1) stage(rank);
  } else if (rank != call_.collective().root) {
    stage(call_.collective().root);
  }
}

void DirectExchange::Copy() {
  const int rank = call_.rank();
  const auto output_from = [&](int giver) {
    return Window(call_.OutputFrom(giver), offset_, chunk_bytes_);
  };
  // This rank's own part first: a peer's may be about to land on its input.
  CopyInto(output_from(rank), Window(call_.InputFor(rank), offset_, chunk_bytes_).data());
  // Then the peers', each rank starting with another, so that they don't all read one cache.
  for (int giver = rank + 1, left = call_.size() - 1; left > 0; ++giver, --left) {
    if (giver == call_.size()) giver = 0;
    CopyInto(output_from(giver), ChunkIn(lockstep_.last(giver), rank));
  }
}

void DirectExchange::Reduce() {
  const int rank = call_.rank();
  const Bytes output = Window(call_.OutputFrom(rank), offset_, chunk_bytes_);
  // Ranks may pass the very same memory, and a faster one may have stored its result there by now.
  // So where peers write the same range, this rank's own operand comes from its slot too.
  const bool staged = call_.collective().operation == Operation::kAllReduce && call_.size() > 1;
  reducer_.Reduce(
      [&](int giver) -> const std::byte* {
        if (giver == rank && !staged) return call_.InputFor(rank).data() + offset_;
        return ChunkIn(lockstep_.last(giver), rank);
      },
      output.size(), output.data());
}

}  // namespace shoal::shm
