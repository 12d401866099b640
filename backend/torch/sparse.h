#ifndef SHOAL_BACKEND_TORCH_SPARSE_H_
#define SHOAL_BACKEND_TORCH_SPARSE_H_

#include <ATen/core/Tensor.h>

#include "absl/status/status.h"
#include "backend/torch/operands.h"
#include "collectives/reduction.h"

namespace shoal::torch_adapter {

// Sums or averages a sparse COO tensor over the ranks, in place. The result is coalesced.
absl::Status SparseAllReduce(Operands& operands, const at::Tensor& tensor, ReduceOp op);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_SPARSE_H_
