// A large all_reduce or reduce, with the arithmetic shared out among the ranks.
//
// The buffer is cut into blocks, and each block into one slice for each rank. A slot has a cell
// for each rank. In step n, a rank's slot holds slice r of its block n in each peer r's cell, and
// the result for its own slice of block n - 1 in its own cell. So each step both scatters one
// block and gathers the one before, and a rank moves about twice the buffer, whatever their number.

#ifndef SHOAL_COLLECTIVES_SHM_SLICED_REDUCTION_H_
#define SHOAL_COLLECTIVES_SHM_SLICED_REDUCTION_H_

#include <cstddef>

#include "collectives/call.h"
#include "collectives/shm/lockstep.h"
#include "collectives/shm/reducer.h"
#include "collectives/shm/step_runner.h"
#include "collectives/shm/tuning.h"

namespace shoal::shm {

// Driven like DirectExchange.
class SlicedReduction {
 public:
  // Decided from what the signatures compare, so ranks that agree on the call agree on this.
  static bool Suits(const Call& call, const Tuning& tuning) {
    // With two ranks, a root that reduces alone is already as fast as its peer can stage.
    const int fewest_ranks = call.traits().rooted() ? 3 : 2;
    return call.traits().reduces && call.traits().same_output && call.size() >= fewest_ranks &&
           call.longest() >= tuning.slice_from_bytes;
  }

  SlicedReduction(const Call& call, Lockstep& lockstep, Reducer& reducer, const Tuning& tuning,
                  int threads);

  void Begin();
  bool Continue(size_t longest);

 private:
  template <typename Visit>
  void Stage(size_t block, const Visit& visit) const;
  Bytes SliceOf(Bytes buffer, size_t block, int rank) const;

  const Call& call_;
  Lockstep& lockstep_;
  Reducer& reducer_;
  const StepRunner runner_;
  const Bytes input_;
  const Bytes output_;  // Empty on a rank that takes nothing.
  const size_t cell_bytes_;
  const bool streams_;
  const bool claims_;  // Two ranks need not, as each goes on to fill the area that it has read.
  const bool streams_staging_;  // Of its results.
  size_t block_ = 0;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_SLICED_REDUCTION_H_
