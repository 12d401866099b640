#ifndef SHOAL_BACKEND_TORCH_SPARSE_H_
#define SHOAL_BACKEND_TORCH_SPARSE_H_

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <optional>

#include "absl/status/status.h"
#include "backend/torch/operands.h"
#include "collectives/reduction.h"

namespace shoal::torch_adapter {

// Sums or averages a sparse COO tensor over the ranks, in place. The result is coalesced.
// `operand` gives the tensor, and is asked again before the result is stored. A CUDA tensor is
// copied to the CPU and back on the current stream, and `user` is the stream that will use it.
// Without one, it is refused.
absl::Status SparseAllReduce(Operands& operands, ReduceOp op,
                             absl::FunctionRef<at::Tensor()> operand,
                             const std::optional<c10::Stream>& user = std::nullopt);

// An inference tensor has no version, and counts as never reassigned.
int64_t VersionOf(const at::Tensor& tensor);

// Whether `tensor.data` has been assigned since `tensor` was `as_issued`, and had `version`. The
// result of an earlier call also replaces its values, but raises its version.
bool WasReassigned(const at::Tensor& tensor, const at::Tensor& as_issued, int64_t version);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_SPARSE_H_
