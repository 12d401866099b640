// Any collective, by having each taker read what each giver has staged for it.
//
// Every part of the input and the output is cut into chunks at the same offsets. In each step a
// giver stages one chunk (of each part, if takers get different parts) in its slot. The takers
// copy or reduce it while the giver stages the next one in its other slot.

#ifndef SHOAL_COLLECTIVES_SHM_DIRECT_EXCHANGE_H_
#define SHOAL_COLLECTIVES_SHM_DIRECT_EXCHANGE_H_

#include <cstddef>

#include "collectives/call.h"
#include "collectives/shm/lockstep.h"
#include "collectives/shm/reducer.h"
#include "collectives/shm/tuning.h"

namespace shoal::shm {

class DirectExchange {
 public:
  DirectExchange(const Call& call, Lockstep& lockstep, Reducer& reducer, const Tuning& tuning)
      : call_(call),
        lockstep_(lockstep),
        reducer_(reducer),
        parts_(call.traits().input_per_rank ? call.size() : 1),
        chunk_bytes_(parts_ == 1 ? tuning.step_bytes : tuning.PartBytes(parts_)) {}

  // Fills the slot for the first step. Writes no output.
  void Begin() { Stage(); }

  // Uses the step just completed. True if it has filled the slot for another. `longest` is the
  // largest part on any rank.
  bool Continue(size_t longest);

 private:
  void Stage();
  void Copy();
  void Reduce();

  // Where in `slot` the chunk for `taker` lies.
  template <typename SlotType>
  auto* ChunkIn(SlotType& slot, int taker) const;

  const Call& call_;
  Lockstep& lockstep_;
  Reducer& reducer_;
  const int parts_;
  const size_t chunk_bytes_;
  size_t offset_ = 0;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_DIRECT_EXCHANGE_H_
