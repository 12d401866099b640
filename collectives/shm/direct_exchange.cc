#include "collectives/shm/direct_exchange.h"

#include <algorithm>

#include "collectives/shm/copy.h"
#include "collectives/shm/ranges.h"

namespace shoal::shm {

// Chunks are packed by the size in the sender's own signature, as it stages the first before it has
// seen any other. Their order starts from the sender, so two ranks write where they have just read.
template <typename HeadType, typename Byte>
Byte* DirectExchange::ChunkIn(HeadType& head, Byte* data, int sender, int receiver) const {
  const size_t part = parts_ == 1 ? 0 : receiver - sender - 1 + (receiver < sender) * call_.size();
  const size_t longest = head.signature.longest;
  if (longest * parts_ <= Head::kInlineBytes) return head.inline_data.data() + part * longest;
  return data + part * std::min(RoundUp(longest, kCacheLine), largest_chunk_);
}

const std::byte* DirectExchange::ChunkFrom(int sender) const {
  return ChunkIn(lockstep_.last_head(sender), lockstep_.last_data(sender), sender, call_.rank());
}

template <typename Visit>
void DirectExchange::Stage(Chunk chunk, const Visit& visit) const {
  const int rank = call_.rank();
  const auto stage = [&](int receiver, std::byte* place, bool streams) {
    const Bytes input = Window(call_.InputFor(receiver), chunk.offset, chunk.bytes);
    visit(Copy{{place, input.size()}, input.data(), streams});
  };
  const auto stage_for = [&](int receiver) {
    stage(receiver, ChunkIn(lockstep_.next_head(), lockstep_.next_data(), rank, receiver),
          streams_staging_);
  };
  if (call_.traits().input_per_rank) {
    for (int receiver = 0; receiver < call_.size(); ++receiver) {
      if (receiver != rank) stage_for(receiver);
    }
  } else if (call_.traits().takers == Holders::kAll) {
    if (call_.size() > 1) stage_for(rank);
    if (KeepsOwnOperand()) stage(rank, reducer_.spare(), false);
  } else if (rank != call_.collective().root) {
    stage_for(call_.collective().root);
  }
}

template <typename Visit>
void DirectExchange::Take(Chunk own, const Visit& visit) const {
  const int rank = call_.rank();
  // This rank's own part first: a peer's may be about to land on its input.
  visit(Copy{call_.OutputFrom(rank), call_.InputFor(rank).data(), streams_}.Part(own.offset,
                                                                                 own.bytes));
  // Then the peers', each rank starting with another, so that they don't all read one cache.
  for (int sender = rank + 1, left = call_.size() - 1; left > 0; ++sender, --left) {
    if (sender == call_.size()) sender = 0;
    const Bytes output = Window(call_.OutputFrom(sender), chunk_.offset, chunk_.bytes);
    visit(Copy{output, ChunkFrom(sender), streams_, claims_});
  }
}

template <typename Runner, typename StageNext>
void DirectExchange::Reduce(const Runner& runner, size_t length, const StageNext& stage_next) {
  const int rank = call_.rank();
  const Bytes output = Window(call_.OutputFrom(rank), chunk_.offset, chunk_.bytes);
  const std::byte* const own =
      KeepsOwnOperand() ? reducer_.spare() : Window(call_.InputFor(rank), chunk_.offset, 0).data();
  const auto source_of = [&](int sender) { return sender == rank ? own : ChunkFrom(sender); };
  // The kernels have no streaming stores, so such a result passes through this rank's slot, where
  // it is still in the first-level cache.
  std::byte* const slot = lockstep_.next_data();
  const bool streams = streams_ && runner_.interleaves() && output.data() != own;
  // Between two ranks the peer's chunk is in that slot, and storing the result there claims it.
  const bool claims_slot = claims_ && call_.size() == 2 && ChunkFrom(1 - rank) == slot;
  runner.Run(
      length, output.size(),
      [&](size_t offset, size_t bytes) {
        runner_.Prefetch({own, output.size()}, offset, bytes);
        reducer_.Reduce(source_of, offset, bytes, streams ? slot : output.data(),
                        claims_slot && !streams ? slot : nullptr);
        if (claims_ && call_.size() > 2) ClaimSources(source_of, rank, call_.size(), offset, bytes);
      },
      [&](const auto& visit) {
        if (streams) visit(Copy{output, slot, true});
        stage_next(visit);
      });
}

template <typename Runner>
[[gnu::flatten, gnu::noinline]] void DirectExchange::BeginWith(const Runner& runner) {
  runner.Run(std::min(chunk_.bytes, call_.longest()), 0, kNoReduction,
             [&](const auto& visit) { Stage(chunk_, visit); });
}

template <typename Runner>
[[gnu::flatten, gnu::noinline]] bool DirectExchange::ContinueWith(const Runner& runner,
                                                                  size_t longest) {
  const Chunk next = {chunk_.offset + chunk_.bytes, LaterChunkBytes(longest)};
  const bool more = next.offset < longest;
  // A gather's root has nothing to stage. It copies its own part of a chunk while the others stage
  // theirs, a step before it takes those. A long all_gather does the same, and so reads each chunk
  // of its input only once.
  Chunk own = chunk_;
  const bool long_all_gather = call_.traits().gathers_to_all() && longest >= 8 * largest_chunk_;
  if ((gathers_to_root_ || long_all_gather) && may_run_ahead_) {
    own = chunk_.offset == 0 ? Chunk{0, next.offset + next.bytes} : next;
  }
  const size_t length =
      std::min(std::max({chunk_.bytes, next.bytes, own.bytes}), longest - chunk_.offset);
  const auto stage_next = [&](const auto& visit) {
    if (more) Stage(next, visit);
  };
  const bool receives = call_.Receives(call_.rank());
  if (receives && call_.traits().reduces) {
    Reduce(runner, length, stage_next);
  } else {
    runner.Run(length, 0, kNoReduction, [&](const auto& visit) {
      if (receives) Take(own, visit);
      stage_next(visit);
    });
  }
  chunk_ = next;
  return more;
}

void DirectExchange::Begin() { runner_.is_plain() ? BeginWith(PlainRunner()) : BeginWith(runner_); }

bool DirectExchange::Continue(size_t longest) {
  return runner_.is_plain() ? ContinueWith(PlainRunner(), longest) : ContinueWith(runner_, longest);
}

}  // namespace shoal::shm
