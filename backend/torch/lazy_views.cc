// Lets conjugated and negated views reach Shoal's backend as they are.
//
// Torch's schemas for its collectives do not say which tensors are written. So its dispatcher hands
// a backend a resolved copy of any such view, and a result stored there is lost without a word.
// Calls bound for any other backend go through torch's own fallback, as before.

#include <ATen/native/MathBitsFallback.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/torch/torch_backend.h"

namespace shoal::torch_adapter {
namespace {

bool BoundForShoal(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   const torch::jit::Stack& stack) {
  const std::optional<int> index = op.schema().argumentIndexWithName("process_group");
  if (!index || !keys.has(c10::DispatchKey::CPU)) return false;
  const auto group = torch::jit::peek(stack, *index, op.schema().arguments().size())
                         .toCustomClass<c10d::ProcessGroup>();
  for (const c10::Device& device : group->getDeviceTypes()) {
    if (device.is_cpu())
      return dynamic_cast<TorchBackend*>(group->getBackend(c10::kCPU).get()) != nullptr;
  }
  return false;
}

struct TorchFallback final : at::native::MathOpFallback {
  using MathOpFallback::MathOpFallback;
  bool is_bit_set(const at::Tensor& tensor) override { return tensor.key_set().has(key); }
};

template <c10::DispatchKey kKey>
void Dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (BoundForShoal(op, keys, *stack)) {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  } else {
    TorchFallback(kKey, c10::toString(kKey)).fallback_impl(op, keys, stack);
  }
}

template <c10::DispatchKey kKey>
void Register(torch::Library& library) {
  for (const char* name :
       {"allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "allgather_",
        "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_", "gather_",
        "gather_into_tensor_", "scatter_", "reduce_scatter_", "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_", "recv_",
        "recv_any_source_"}) {
    const auto op = c10::Dispatcher::singleton().findSchema({std::string("c10d::") + name, ""});
    if (op && !op->hasKernelForDispatchKey(kKey)) {
      library.impl(name, torch::CppFunction::makeFromBoxedFunction<&Dispatch<kKey>>());
    }
  }
}

TORCH_LIBRARY_IMPL(c10d, Conjugate, library) { Register<c10::DispatchKey::Conjugate>(library); }
TORCH_LIBRARY_IMPL(c10d, Negative, library) { Register<c10::DispatchKey::Negative>(library); }

}  // namespace
}  // namespace shoal::torch_adapter
