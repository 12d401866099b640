// Any collective, by having each receiver read what each sender has staged for it.
//
// Every part of the input and the output is cut into chunks at the same offsets. In each step a
// sender stages one chunk (of each part, if receivers get different parts) in its slot. The
// receivers copy or reduce it while the sender stages the next one in its other slot.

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
        chunk_bytes_(parts_ == 1 ? tuning.step_bytes : tuning.PartBytes(parts_)),
        streaming_(tuning.Streams(call)) {}

  // Fills the slot for the first step. Writes no output.
  void Begin() { Stage(); }

  // Uses the step just completed. True if it has filled the slot for another. `longest` is the
  // largest part on any rank.
  bool Continue(size_t longest);

 private:
  void Stage();
  void Copy();
  void Reduce();

  // Where a sender's chunk for `receiver` lies: in its head or in its data.
  template <typename HeadType, typename Byte>
  Byte* ChunkIn(HeadType& head, Byte* data, int receiver) const;
  const std::byte* ChunkFrom(int sender) const;

  // Ranks may pass the very same memory to an all_reduce, and a faster one may store its result
  // there before this one has read its own operand. So that is copied before the step.
  bool KeepsOwnOperand() const { return call_.traits().reduces_to_all() && call_.size() > 1; }

  const Call& call_;
  Lockstep& lockstep_;
  Reducer& reducer_;
  const int parts_;
  const size_t chunk_bytes_;
  const bool streaming_;
  size_t offset_ = 0;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_DIRECT_EXCHANGE_H_
