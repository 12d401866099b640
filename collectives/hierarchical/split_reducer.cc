#include "collectives/hierarchical/split_reducer.h"

#include "base/status.h"
#include "collectives/reduce/reduce.h"

namespace shoal::hierarchical {

SplitReducer::SplitReducer(Links& links, bool rank_order)
    : links_(links),
      topology_(links.topology()),
      rank_order_(rank_order),
      factors_(topology_.size()),
      sources_(topology_.size()) {}

void SplitReducer::Begin(const Call& call) {
  using enum DType;
  reduction_ = call.collective().reduction;
  row_dtype_ = dtype_ = call.dtype();
  partial_ = !rank_order_ && topology_.most_ranks() > 1;
  if (reduction_.op == ReduceOp::kMin || reduction_.op == ReduceOp::kMax) return;  // Always exact.
  if (dtype_ == kFloat16 || dtype_ == kBFloat16) {
    partial_ &= topology_.most_ranks() > 2;
    if (partial_) row_dtype_ = kFloat32;
  } else if (dtype_ <= kUint64) {
    partial_ &= reduction_.op != ReduceOp::kAvg;
  } else {
    partial_ &=
        dtype_ == kFloat32 || dtype_ == kFloat64 || dtype_ == kComplex64 || dtype_ == kComplex128;
  }
}

absl::StatusOr<Bytes> SplitReducer::Collect(Bytes input, Bytes room) {
  const size_t row_bytes = RowBytes(input.size() / SizeOf(dtype_));
  const Bytes rows = room.subspan(0, row_bytes * Rows(topology_.home()));
  if (row_dtype_ != dtype_) {
    const Bytes wide = wide_.Get(row_bytes);
    Convert(dtype_, input.data(), row_dtype_, wide.data(), input.size() / SizeOf(dtype_));
    input = wide;
  } else if (topology_.neighbours().size() == 1 &&
             !(partial_ && reduction_.op == ReduceOp::kPremulSum)) {
    return input;
  }
  const Buffer own = BufferOf(input, row_dtype_);
  const Buffer all = BufferOf(rows, row_dtype_);
  const Reduction first = reduction_.op == ReduceOp::kAvg ? ReduceOp::kSum : reduction_;
  SHOAL_RETURN_IF_ERROR(links_.Locally(partial_ ? Collective{Operation::kReduce, own, all, first}
                                                : Gather(own, all, 0)));
  return rows;
}

void SplitReducer::Finish(absl::FunctionRef<const std::byte*(int)> rows_of, size_t own_stride,
                          Bytes result) {
  const size_t count = result.size() / SizeOf(dtype_);
  if (count == 0) return;
  for (int machine = 0; machine < topology_.machines(); ++machine) {
    const size_t stride = machine == topology_.home() ? own_stride : RowBytes(count);
    for (size_t row = 0; row < Rows(machine); ++row) {
      sources_[partial_ ? machine : topology_.ranks(machine)[row]] =
          rows_of(machine) + row * stride;
    }
  }
  const ReduceOp op = reduction_.op;
  const bool sums = partial_ && (op == ReduceOp::kAvg || op == ReduceOp::kPremulSum);
  const Bytes total = row_dtype_ == dtype_ ? result : wide_.Get(RowBytes(count));
  FindReduceKernel(row_dtype_, sums ? ReduceOp::kSum : op)(
      {.sources = sources_.data(),
       .factors = factors_.data(),
       .source_count = static_cast<size_t>(partial_ ? topology_.machines() : topology_.size()),
       .count = count,
       .destination = total.data()});
  const bool divides = partial_ && op == ReduceOp::kAvg;
  if (divides || row_dtype_ != dtype_) {
    Convert(row_dtype_, total.data(), dtype_, result.data(), count, divides ? topology_.size() : 1);
  }
}

}  // namespace shoal::hierarchical
