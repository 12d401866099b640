#ifndef SHOAL_BACKEND_TORCH_TORCH_WORK_H_
#define SHOAL_BACKEND_TORCH_TORCH_WORK_H_

#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/torch/operands.h"
#include "backend/work.h"

namespace shoal::torch_adapter {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// What a call uses until it is done. Releasing a tensor can take the GIL, so this is released by a
// caller's thread or a callback thread, never by one that is moving data.
struct HeldTensors {
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;  // The Work's result.
  std::optional<DenseTensor> message;
};

// A c10d::Work for what `start` starts. `title` is its name in the profiler. The tensors are held
// until the end, also if the Work is dropped before.
WorkPtr StartWork(int rank, c10d::OpType type, const char* title, HeldTensors tensors,
                  absl::FunctionRef<Work(const HeldTensors&)> start);

// A future for these tensors, which orders CUDA streams if they are on a GPU.
c10::intrusive_ptr<c10::ivalue::Future> MakeFuture(at::TensorList tensors);

// A Work that ends when all of `works` have. Null ones have.
WorkPtr JoinWorks(int rank, std::vector<WorkPtr> works);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_TORCH_WORK_H_
