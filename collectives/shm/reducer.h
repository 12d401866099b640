#ifndef SHOAL_COLLECTIVES_SHM_REDUCER_H_
#define SHOAL_COLLECTIVES_SHM_REDUCER_H_

#include <array>
#include <bit>
#include <cstddef>
#include <vector>

#include "collectives/call.h"
#include "collectives/reduce/reduce.h"
#include "collectives/shm/lockstep.h"

namespace shoal::shm {

// Reduces one range from each rank, in rank order, with scratch that is allocated once.
class Reducer {
 public:
  Reducer(int ranks, size_t spare_bytes)
      : sources_(ranks), factors_(ranks), spare_(spare_bytes / kCacheLine + 1) {}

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

  // `source_of(rank)` is where that rank's `bytes` begin.
  template <typename SourceOf>
  void Reduce(SourceOf source_of, size_t bytes, std::byte* destination,
              std::byte* second_destination = nullptr) {
    if (bytes == 0) return;
    for (size_t rank = 0; rank < sources_.size(); ++rank) {
      sources_[rank] = source_of(static_cast<int>(rank));
    }
    kernel_({.sources = sources_.data(),
             .factors = factors_.data(),
             .source_count = sources_.size(),
             .count = bytes >> element_shift_,
             .destination = destination,
             .second_destination = second_destination});
  }

 private:
  struct alignas(kCacheLine) Line {
    std::array<std::byte, kCacheLine> bytes;
  };

  ReduceKernel kernel_ = nullptr;
  int element_shift_ = 0;
  std::vector<const std::byte*> sources_;
  std::vector<double> factors_;
  std::vector<Line> spare_;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_REDUCER_H_
