#include "collectives/shm/sliced_reduction.h"

#include <algorithm>

#include "collectives/shm/copy.h"
#include "collectives/shm/ranges.h"

namespace shoal::shm {

SlicedReduction::SlicedReduction(const Call& call, Lockstep& lockstep, Reducer& reducer,
                                 const Tuning& tuning, int threads)
    : call_(call),
      lockstep_(lockstep),
      reducer_(reducer),
      runner_(call, tuning, threads),
      input_(call.InputFor(call.traits().rooted() ? call.collective().root : call.rank())),
      output_(call.OutputFrom(call.rank())),
      cell_bytes_(tuning.PartBytes(call.size())),
      streams_(tuning.Streams(call) && input_.data() != output_.data()),
      claims_(call.size() > 2 && call.longest() / call.size() >= tuning.claim_from_bytes),
      streams_staging_(call.size() > 2 && !call.traits().rooted() &&
                       call.longest() / call.size() >= tuning.stream_staging_from_bytes) {}

Bytes SlicedReduction::SliceOf(Bytes buffer, size_t block, int rank) const {
  const size_t block_bytes = cell_bytes_ * call_.size();
  return Slice(Window(buffer, block * block_bytes, block_bytes), rank, call_.size());
}

template <typename Visit>
void SlicedReduction::Stage(size_t block, const Visit& visit) const {
  for (int peer = 0; peer < call_.size(); ++peer) {
    if (peer == call_.rank()) continue;
    const Bytes slice = SliceOf(input_, block, peer);
    visit(Copy{{&lockstep_.next_data()[peer * cell_bytes_], slice.size()}, slice.data()});
  }
}

void SlicedReduction::Begin() {
  runner_.Run(SliceOf(input_, 0, 0).size(), 0, kNoReduction,
              [&](const auto& visit) { Stage(0, visit); });
}

bool SlicedReduction::Continue(size_t longest) {
  const int rank = call_.rank();
  const int size = call_.size();
  // Even if ranks pass the very same memory, none writes this slice until its result is published.
  const Bytes own = SliceOf(input_, block_, rank);
  std::byte* const result = output_.empty() ? nullptr : SliceOf(output_, block_, rank).data();
  const size_t cell = rank * cell_bytes_;
  std::byte* const staged = &lockstep_.next_data()[cell];
  const auto source_of = [&](int sender) {
    return sender == rank ? own.data() : &lockstep_.last_data(sender)[cell];
  };
  runner_.Run(
      std::min(cell_bytes_, longest), own.size(),
      [&](size_t offset, size_t bytes) {
        runner_.Prefetch(own, offset, bytes);
        streams_staging_ ? reducer_.Reduce(source_of, offset, bytes, result)
                         : reducer_.Reduce(source_of, offset, bytes, staged, result);
        if (claims_) ClaimSources(source_of, rank, size, offset, bytes);
      },
      [&](const auto& visit) {
        if (streams_staging_) visit(Copy{{staged, own.size()}, result, true});
        for (int turn = 1; turn < size && block_ > 0; ++turn) {
          const int peer = (rank + turn) % size;
          visit(Copy{SliceOf(output_, block_ - 1, peer),
                     &lockstep_.last_data(peer)[peer * cell_bytes_], streams_,
                     claims_ && call_.traits().rooted()});
        }
        Stage(block_ + 1, visit);
      });
  return block_++ * cell_bytes_ * size < longest;
}

}  // namespace shoal::shm
