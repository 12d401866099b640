#include "collectives/shm/direct_exchange.h"

#include <algorithm>

#include "collectives/shm/ranges.h"

namespace shoal::shm {

// Chunks are packed by the size in the sender's own signature, as it stages the first before it has
// seen any other.
template <typename HeadType, typename Byte>
Byte* DirectExchange::ChunkIn(HeadType& head, Byte* data, int receiver) const {
  const size_t part = parts_ == 1 ? 0 : receiver;
  const size_t longest = head.signature.longest;
  if (longest * parts_ <= Head::kInlineBytes) return head.inline_data.data() + part * longest;
  return data + part * std::min(RoundUp(longest, kCacheLine), chunk_bytes_);
}

const std::byte* DirectExchange::ChunkFrom(int sender) const {
  return ChunkIn(lockstep_.last_head(sender), lockstep_.last_data(sender), call_.rank());
}

[[gnu::flatten]] bool DirectExchange::Continue(size_t longest) {
  if (call_.Receives(call_.rank())) call_.traits().reduces ? Reduce() : Copy();
  offset_ += chunk_bytes_;
  if (offset_ >= longest) return false;
  Stage();
  return true;
}

[[gnu::flatten]] void DirectExchange::Stage() {
  const int rank = call_.rank();
  const auto stage = [&](int receiver) {
    CopyFrom(Window(call_.InputFor(receiver), offset_, chunk_bytes_),
             ChunkIn(lockstep_.next_head(), lockstep_.next_data(), receiver));
  };
  if (parts_ > 1) {
    for (int receiver = 0; receiver < parts_; ++receiver) {
      if (receiver != rank) stage(receiver);
    }
  } else if (call_.traits().receivers == Holders::kAll) {
    if (call_.size() > 1) stage(rank);
    if (KeepsOwnOperand())
      CopyFrom(Window(call_.InputFor(rank), offset_, chunk_bytes_), reducer_.spare());
  } else if (rank != call_.collective().root) {
    stage(call_.collective().root);
  }
}

void DirectExchange::Copy() {
  const int rank = call_.rank();
  const auto output_from = [&](int sender) {
    return Window(call_.OutputFrom(sender), offset_, chunk_bytes_);
  };
  // This rank's own part first: a peer's may be about to land on its input.
  CopyOrStream(streaming_, output_from(rank),
               Window(call_.InputFor(rank), offset_, chunk_bytes_).data(), chunk_bytes_);
  // Then the peers', each rank starting with another, so that they don't all read one cache.
  for (int sender = rank + 1, left = call_.size() - 1; left > 0; ++sender, --left) {
    if (sender == call_.size()) sender = 0;
    CopyOrStream(streaming_, output_from(sender), ChunkFrom(sender));
  }
}

void DirectExchange::Reduce() {
  const int rank = call_.rank();
  const Bytes output = Window(call_.OutputFrom(rank), offset_, chunk_bytes_);
  const std::byte* own =
      KeepsOwnOperand() ? reducer_.spare() : call_.InputFor(rank).data() + offset_;
  reducer_.Reduce([&](int sender) { return sender == rank ? own : ChunkFrom(sender); },
                  output.size(), output.data());
}

}  // namespace shoal::shm
