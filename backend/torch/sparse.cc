#include "backend/torch/sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <numeric>
#include <vector>

#include "backend/torch/cuda_streams.h"
#include "base/status.h"

namespace shoal::torch_adapter {
namespace {

// Every rank's rows, one after another.
absl::StatusOr<at::Tensor> GatherRows(Operands& operands, const at::Tensor& own,
                                      const std::vector<int64_t>& rows) {
  std::vector<int64_t> sizes = own.sizes().vec();
  sizes[0] = std::reduce(rows.begin(), rows.end());
  at::Tensor all = at::empty(sizes, own.options());
  SHOAL_RETURN_IF_ERROR(operands.Run(
      AllGather(operands.Use(own, Access::kRead), operands.UseRows(all, rows, Access::kWrite))));
  return all;
}

}  // namespace

int64_t VersionOf(const at::Tensor& tensor) {
  return tensor.is_inference() ? -1 : tensor._version();
}

bool WasReassigned(const at::Tensor& tensor, const at::Tensor& as_issued, int64_t version) {
  return !tensor.is_inference() && tensor._version() == version &&
         !tensor._values().is_alias_of(as_issued._values());
}

absl::Status SparseAllReduce(Operands& operands, ReduceOp op,
                             absl::FunctionRef<at::Tensor()> operand,
                             const std::optional<c10::Stream>& user) {
  const at::Tensor tensor = operand().variable_data();
  const c10::InferenceMode inference(tensor.is_inference());
  const c10::NoGradGuard no_grad;
  if (op != ReduceOp::kSum && op != ReduceOp::kAvg) {
    operands.Refuse(c10::str("sparse tensors take SUM or AVG, not ", NameOf(op)));
  }
  if (op == ReduceOp::kAvg && tensor.scalar_type() == at::kBool) {
    operands.Refuse("AVG is not defined for bool");
  }
  if (user) {
    operands.MoveToCpu();
  } else if (!tensor.is_cpu()) {
    operands.Refuse("a sparse tensor is not on the CPU");
  }
  for (const int64_t size : tensor.sizes()) operands.Require(size);
  operands.Require(tensor.sparse_dim());
  operands.Require(static_cast<int64_t>(tensor.scalar_type()));
  operands.Require(static_cast<int64_t>(op));

  const at::Tensor own = (user ? tensor.cpu() : tensor).coalesce();
  const int64_t own_rows = own._nnz();
  std::vector<int64_t> rows(operands.size());
  SHOAL_RETURN_IF_ERROR(operands.Run(AllGather({&own_rows, 1}, rows)));
  SHOAL_ASSIGN_OR_RETURN(const at::Tensor indices, GatherRows(operands, own._indices().t(), rows));
  SHOAL_ASSIGN_OR_RETURN(at::Tensor values, GatherRows(operands, own._values(), rows));

  // Every rank adds the same rows in the same way, so all get the same bits.
  if (values.is_floating_point() && values.element_size() < 4) values = values.to(at::kFloat);
  const at::Tensor sum = at::_sparse_coo_tensor_unsafe(indices.t(), values, tensor.sizes(),
                                                       values.options().layout(at::kSparse))
                             .coalesce();
  if (op == ReduceOp::kAvg && at::isIntegralType(sum.scalar_type(), /*includeBool=*/false)) {
    sum._values().div_(operands.size(), "trunc");
  } else if (op == ReduceOp::kAvg) {
    sum._values().div_(operands.size());
  }
  const at::Tensor result = operand().copy_(sum);
  if (!user) return absl::OkStatus();
  for (const at::Tensor& part : {result._indices(), result._values()}) {
    TorchCuda().recordDataPtrOnStream(part.storage().data_ptr(), *user);
  }
  return absl::OkStatus();
}

}  // namespace shoal::torch_adapter
