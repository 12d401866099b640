#ifndef SHOAL_BACKEND_TORCH_GPU_CALL_H_
#define SHOAL_BACKEND_TORCH_GPU_CALL_H_

#include <cstdint>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "backend/process_group.h"

namespace shoal::torch_adapter {

inline uint64_t BytesIn(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.numel() * tensor.element_size() : 0;
}

// Those of all_to_all_single. They are empty where the parts are even.
struct SplitSizes {
  at::IntArrayRef input;
  at::IntArrayRef output;
};

// What decides the route of one of torch's calls. The tensors are the caller's.
struct GpuCall {
  c10d::OpType type;
  Operation operation;
  c10::Device device;
  at::TensorList inputs;
  at::TensorList outputs;
  ReduceOp op = ReduceOp::kSum;
  std::optional<int> peer;  // For a message.
  bool asynchronous = true;
  int root = 0;
  SplitSizes rows;

  uint64_t bytes() const {
    uint64_t sum = 0;
    for (const at::Tensor& tensor : inputs.empty() ? outputs : inputs) sum += BytesIn(tensor);
    return sum;
  }
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_GPU_CALL_H_
