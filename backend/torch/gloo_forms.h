// Arguments that Gloo accepts and Shoal's own backend refuses, for a backend that stands in for it.

#ifndef SHOAL_BACKEND_TORCH_GLOO_FORMS_H_
#define SHOAL_BACKEND_TORCH_GLOO_FORMS_H_

#include <ATen/core/Tensor.h>

#include <vector>

#include "absl/status/status.h"
#include "backend/torch/operands.h"

namespace shoal::torch_adapter {

// `inputs`, with a copy in place of each that shares a storage with one of `outputs`. Empty if
// there is none. Gloo copies its inputs, so they may overlap the outputs in any way. Without
// `fill`, a copy gets no values.
std::vector<at::Tensor> CopyOverlappingInputs(at::TensorList inputs, at::TensorList outputs,
                                              bool fill);

// Gloo copies the inputs of a reduce_scatter before it returns, so programs reuse them at once.
std::vector<at::Tensor> CopyInputs(at::TensorList inputs);

// Calls in which each rank passes several tensors of one size, as if each were a rank's.
absl::Status AllReduceSeveral(Operands& operands, at::TensorList tensors, Reduction reduction);
absl::Status BroadcastSeveral(Operands& operands, at::TensorList tensors, int root,
                              int64_t root_tensor);
// `outputs` is a list for each input, each with a tensor for every input of every rank.
absl::Status AllGatherSeveral(Operands& operands, at::TensorList inputs, at::TensorList outputs);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_GLOO_FORMS_H_
