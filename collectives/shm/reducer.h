#ifndef SHOAL_COLLECTIVES_SHM_REDUCER_H_
#define SHOAL_COLLECTIVES_SHM_REDUCER_H_

#include <array>
#include <bit>
#include <cstddef>
#include <vector>

#include "collectives/call.h"
#include "collectives/group/layout.h"
#include "collectives/reduce/reduce.h"
#include "collectives/shm/lockstep.h"

namespace shoal::shm {

// Reduces one range from each rank, in rank order, with scratch that is allocated once.
class Reducer {
 public:
  Reducer(int ranks, size_t spare_bytes) : factors_(ranks), spare_(spare_bytes / kCacheLine + 1) {}

  // Room for a private copy of this rank's operand.
  std::byte* spare() { return spare_.front().bytes.data(); }

  // Call after the first step of an agreed reduction, whose slots hold the ranks' factors.
  void Begin(const Call& call, const Lockstep& lockstep) {
    const ReduceOp op = call.collective().reduction.op;
    kernel_ = call.kernel();
    element_shift_ = std::countr_zero(SizeOf(call.dtype()));
    if (op != ReduceOp::kPremulSum) return;
    for (int rank = 0; rank < call.size(); ++rank) factors_[rank] = lockstep.last(rank).factor;
  }

  // Reduces `bytes` that lie `offset` after `source_of(rank)`, to as far after the destinations.
  // Thread-safe.
  template <typename SourceOf>
  void Reduce(const SourceOf& source_of, size_t offset, size_t bytes, std::byte* destination,
              std::byte* second_destination = nullptr) const {
    std::array<const std::byte*, kMaxRanks> sources;
    for (size_t rank = 0; rank < factors_.size(); ++rank) {
      sources[rank] = source_of(static_cast<int>(rank)) + offset;
    }
    kernel_({.sources = sources.data(),
             .factors = factors_.data(),
             .source_count = factors_.size(),
             .count = bytes >> element_shift_,
             .destination = destination + offset,
             .second_destination = second_destination ? second_destination + offset : nullptr});
  }

 private:
  struct alignas(kCacheLine) Line {
    std::array<std::byte, kCacheLine> bytes;
  };

  ReduceKernel kernel_ = nullptr;
  int element_shift_ = 0;
  std::vector<double> factors_;
  std::vector<Line> spare_;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_REDUCER_H_
