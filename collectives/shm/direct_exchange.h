// Any collective, by having each receiver read what each sender has staged for it.
//
// Every part of the input and the output is cut into chunks at the same offsets. In each step a
// sender stages one chunk (of each part, if receivers get different parts) in its slot. The
// receivers copy or reduce it while the sender stages the next one in its other slot.

#ifndef SHOAL_COLLECTIVES_SHM_DIRECT_EXCHANGE_H_
#define SHOAL_COLLECTIVES_SHM_DIRECT_EXCHANGE_H_

#include <algorithm>
#include <cstddef>

#include "collectives/call.h"
#include "collectives/shm/lockstep.h"
#include "collectives/shm/reducer.h"
#include "collectives/shm/step_runner.h"
#include "collectives/shm/tuning.h"

namespace shoal::shm {

class DirectExchange {
 public:
  DirectExchange(const Call& call, Lockstep& lockstep, Reducer& reducer, const Tuning& tuning,
                 int threads)
      : call_(call),
        lockstep_(lockstep),
        reducer_(reducer),
        tuning_(tuning),
        runner_(call, tuning, threads),
        parts_(call.traits().input_per_rank ? std::max(call.size() - 1, 1) : 1),
        largest_chunk_(parts_ == 1 ? tuning.step_bytes : tuning.PartBytes(parts_)),
        streams_(tuning.Streams(call)),
        claims_(call.longest() >= tuning.claim_from_bytes && ShouldClaim(call)),
        streams_staging_(call.longest() >= tuning.stream_staging_from_bytes &&
                         HasManyReaders(call)),
        gathers_to_root_(call.collective().operation == Operation::kGather),
        chunk_{0, FirstChunkBytes()} {}

  // Fills the slot for the first step. Writes no output.
  void Begin();

  // Uses the step just completed. True if it has filled the slot for another. `longest` is the
  // largest part on any rank.
  bool Continue(size_t longest);

  // For a call in which a peer's input may lie in this rank's output: no chunk of the output is
  // then written before all ranks have staged that chunk.
  void ForbidRunningAhead() { may_run_ahead_ = false; }

 private:
  struct Chunk {
    size_t offset;
    size_t bytes;
  };

  static bool HasManyReaders(const Call& call) {
    return call.size() > 2 && !call.traits().input_per_rank &&
           call.traits().takers == Holders::kAll;
  }

  // Two ranks that both send need not, as each goes on to fill the area that it has read.
  static bool ShouldClaim(const Call& call) {
    return call.size() == 2 ? call.traits().rooted() : !HasManyReaders(call);
  }

  // The first chunk is staged before the ranks know `longest`. See Tuning::one_way_step_bytes.
  size_t FirstChunkBytes() const {
    if (!call_.traits().rooted()) return largest_chunk_;
    return std::min(tuning_.one_way_step_bytes / (gathers_to_root_ ? 2 : 1), largest_chunk_);
  }
  size_t LaterChunkBytes(size_t longest) const {
    if (!call_.traits().rooted() || gathers_to_root_) return largest_chunk_;
    return std::min(std::max(RoundUp(longest / 8, kPage), tuning_.one_way_step_bytes),
                    largest_chunk_);
  }

  template <typename Runner>
  void BeginWith(const Runner& runner);
  template <typename Runner>
  bool ContinueWith(const Runner& runner, size_t longest);

  // These two call `visit` with each Copy that they need.
  template <typename Visit>
  void Stage(Chunk chunk, const Visit& visit) const;
  template <typename Visit>
  void Take(Chunk own, const Visit& visit) const;

  template <typename Runner, typename StageNext>
  void Reduce(const Runner& runner, size_t length, const StageNext& stage_next);

  // Where a sender's chunk for `receiver` lies: in its head or in its data.
  template <typename HeadType, typename Byte>
  Byte* ChunkIn(HeadType& head, Byte* data, int sender, int receiver) const;
  const std::byte* ChunkFrom(int sender) const;

  // Ranks may pass the very same memory to an all_reduce, and a faster one may store its result
  // there before this one has read its own operand. So that is copied before the step.
  bool KeepsOwnOperand() const { return call_.traits().reduces_to_all() && call_.size() > 1; }

  const Call& call_;
  Lockstep& lockstep_;
  Reducer& reducer_;
  const Tuning& tuning_;
  const StepRunner runner_;
  const int parts_;  // In a slot.
  const size_t largest_chunk_;
  const bool streams_;
  const bool claims_;
  const bool streams_staging_;
  const bool gathers_to_root_;
  bool may_run_ahead_ = true;
  Chunk chunk_;  // The last one staged.
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_DIRECT_EXCHANGE_H_
