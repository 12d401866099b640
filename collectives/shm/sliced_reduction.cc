#include "collectives/shm/sliced_reduction.h"

#include "collectives/shm/ranges.h"

namespace shoal::shm {

SlicedReduction::SlicedReduction(const Call& call, Lockstep& lockstep, Reducer& reducer,
                                 const Tuning& tuning)
    : call_(call),
      lockstep_(lockstep),
      reducer_(reducer),
      input_(call.InputFor(call.traits().rooted() ? call.collective().root : call.rank())),
      output_(call.OutputFrom(call.rank())),
      cell_bytes_(tuning.PartBytes(call.size())) {}

Bytes SlicedReduction::SliceOf(Bytes buffer, size_t block, int rank) const {
  const size_t block_bytes = cell_bytes_ * call_.size();
  return Slice(Window(buffer, block * block_bytes, block_bytes), rank, call_.size());
}

void SlicedReduction::Stage() {
  for (int peer = 0; peer < call_.size(); ++peer) {
    if (peer == call_.rank()) continue;
    CopyFrom(SliceOf(input_, block_, peer), &lockstep_.next_data()[peer * cell_bytes_]);
  }
}

bool SlicedReduction::Continue(size_t longest) {
  const int rank = call_.rank();
  const int size = call_.size();
  if (block_ > 0) {
    for (int turn = 1; turn < size; ++turn) {
      const int peer = (rank + turn) % size;
      CopyInto(SliceOf(output_, block_ - 1, peer), &lockstep_.last_data(peer)[peer * cell_bytes_]);
    }
  }
  if (block_ * cell_bytes_ * size >= longest) return false;

  // Even if ranks pass the very same memory, none writes this slice until its result is published.
  const size_t cell = rank * cell_bytes_;
  const Bytes own = SliceOf(input_, block_, rank);
  reducer_.Reduce(
      [&](int sender) { return sender == rank ? own.data() : &lockstep_.last_data(sender)[cell]; },
      own.size(), &lockstep_.next_data()[cell],
      output_.empty() ? nullptr : SliceOf(output_, block_, rank).data());
  ++block_;
  Stage();
  return true;
}

}  // namespace shoal::shm
