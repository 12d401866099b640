// A reduction in two halves: within each machine, and then over the machines.
//
// What a machine contributes is its rows. As a rule it has one, its partial result in rank order,
// and those are reduced in the order of the machines. Partial results of 16-bit floats are float32,
// so that the total is rounded once. Where a partial result has no type to travel in (the exact
// mean of integers, 8-bit floats), or would be no smaller, each rank's input is a row, and they
// are reduced in rank order. The choice depends on the dtype, the op and the placement: never on
// the size, or on where an element lies.

#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_SPLIT_REDUCER_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_SPLIT_REDUCER_H_

#include <cstddef>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/hierarchical/links.h"
#include "collectives/hierarchical/scratch.h"

namespace shoal::hierarchical {

// For one thread at a time. Counts are of elements.
class SplitReducer {
 public:
  SplitReducer(Links& links, bool rank_order);

  // Before the rest, for a call that reduces and is not refused.
  void Begin(const Call& call);

  // For PREMUL_SUM, on a leader, before Finish.
  void SetFactor(int rank, double factor) { factors_[rank] = factor; }

  size_t Rows(int machine) const { return partial_ ? 1 : topology_.ranks(machine).size(); }
  size_t RowBytes(size_t count) const { return count * SizeOf(row_dtype_); }

  // The most that any machine's rows take.
  size_t MostBytes(size_t count) const {
    return RowBytes(count) * (partial_ ? 1 : topology_.most_ranks());
  }

  // The first half, for all of a machine's ranks together. Returns its rows, one after another,
  // on the leader. They lie in `room`, or are `input` itself. Only the leader needs room.
  absl::StatusOr<Bytes> Collect(Bytes input, Bytes room);

  // The second half. `rows_of(machine)` holds that machine's rows, each of as many elements as
  // `result`. For this machine they are `own_stride` bytes apart. `result` may be one of them.
  void Finish(absl::FunctionRef<const std::byte*(int)> rows_of, size_t own_stride, Bytes result);

 private:
  Links& links_;
  const Topology& topology_;
  const bool rank_order_;
  Reduction reduction_;
  DType dtype_ = {};
  DType row_dtype_ = {};
  bool partial_ = false;
  std::vector<double> factors_;
  std::vector<const std::byte*> sources_;
  Scratch wide_;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_SPLIT_REDUCER_H_
