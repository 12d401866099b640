#include "backend/torch/gloo_forms.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "backend/torch/sparse.h"
#include "base/status.h"

namespace shoal::torch_adapter {
namespace {

// As in any collective, autograd does not see what is written.
using OutsideAutograd = at::AutoDispatchBelowADInplaceOrView;

bool Alike(Operands& operands, at::TensorList tensors) {
  operands.Require(std::ssize(tensors));
  const bool alike = std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    return tensor.sizes() == tensors[0].sizes() &&
           tensor.options().type_equal(tensors[0].options());
  });
  if (!alike) operands.Refuse("the tensors of one rank differ in size or type");
  return alike;
}

at::Tensor Combine(const at::Tensor& a, const at::Tensor& b, ReduceOp op) {
  switch (op) {
    case ReduceOp::kProduct:
      return a.mul(b);
    case ReduceOp::kMin:
      return a.minimum(b);
    case ReduceOp::kMax:
      return a.maximum(b);
    case ReduceOp::kBitAnd:
      return a.bitwise_and(b);
    case ReduceOp::kBitOr:
      return a.bitwise_or(b);
    case ReduceOp::kBitXor:
      return a.bitwise_xor(b);
    case ReduceOp::kSum:
    case ReduceOp::kAvg:
    case ReduceOp::kPremulSum:
      break;
  }
  return a.add(b);
}

}  // namespace

std::vector<at::Tensor> CopyOverlappingInputs(at::TensorList inputs, at::TensorList outputs,
                                              bool fill) {
  std::vector<at::Tensor> copies;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto overlaps = [&](const at::Tensor& output) {
      return output.has_storage() && output.is_alias_of(inputs[i]);
    };
    if (!inputs[i].has_storage() || std::ranges::none_of(outputs, overlaps)) continue;
    if (copies.empty()) copies = inputs.vec();
    const OutsideAutograd guard;
    copies[i] = fill ? inputs[i].clone() : at::empty_like(inputs[i]);
  }
  return copies;
}

std::vector<at::Tensor> CopyInputs(at::TensorList inputs) {
  const OutsideAutograd guard;
  std::vector<at::Tensor> copies = Snapshot(inputs);
  for (at::Tensor& input : copies) input = input.clone(at::MemoryFormat::Contiguous);
  return copies;
}

absl::Status AllReduceSeveral(Operands& operands, at::TensorList tensors, Reduction reduction) {
  const OutsideAutograd guard;
  if (!Alike(operands, tensors)) return operands.Run(Barrier());
  if (operands.rehearsing() && tensors[0].is_sparse()) return absl::OkStatus();
  at::Tensor total = tensors[0];
  for (size_t i = 1; i < tensors.size() && !operands.rehearsing(); ++i) {
    total = Combine(total, tensors[i], reduction.op);
  }
  SHOAL_RETURN_IF_ERROR(
      total.is_sparse()
          ? SparseAllReduce(operands, reduction.op, [&] { return total; })
          : operands.Run(AllReduce(operands.Use(total, Access::kReadWrite), reduction)));
  if (operands.rehearsing()) return absl::OkStatus();
  for (const at::Tensor& tensor : tensors) tensor.copy_(total);
  return absl::OkStatus();
}

absl::Status BroadcastSeveral(Operands& operands, at::TensorList tensors, int root,
                              int64_t root_tensor) {
  const OutsideAutograd guard;
  const bool known = root_tensor >= 0 && root_tensor < std::ssize(tensors);
  if (!known) operands.Refuse(c10::str("there is no root tensor ", root_tensor));
  if (!Alike(operands, tensors) || !known) return operands.Run(Barrier());
  const at::Tensor& moved = tensors[root_tensor];
  const Access access = operands.rank() == root ? Access::kRead : Access::kWrite;
  SHOAL_RETURN_IF_ERROR(operands.Run(Broadcast(operands.Use(moved, access), root)));
  if (operands.rehearsing()) return absl::OkStatus();
  for (const at::Tensor& tensor : tensors) tensor.copy_(moved);
  return absl::OkStatus();
}

absl::Status AllGatherSeveral(Operands& operands, at::TensorList inputs, at::TensorList outputs) {
  const OutsideAutograd guard;
  const size_t parts = inputs.size() * operands.size();
  const bool complete = outputs.size() == inputs.size() * parts;
  if (!complete) operands.Refuse("each output list needs a tensor for every input of every rank");
  if (!complete || !Alike(operands, inputs) || !Alike(operands, outputs)) {
    return operands.Run(Barrier());
  }
  const at::Tensor own = at::stack(inputs);
  const at::Tensor all = at::stack(outputs.slice(0, parts));
  SHOAL_RETURN_IF_ERROR(
      operands.Run(AllGather(operands.Use(own, Access::kRead), operands.Use(all, Access::kWrite))));
  if (operands.rehearsing()) return absl::OkStatus();
  for (size_t i = 0; i < outputs.size(); ++i)
    outputs[i].copy_(all[static_cast<int64_t>(i % parts)]);
  return absl::OkStatus();
}

}  // namespace shoal::torch_adapter
