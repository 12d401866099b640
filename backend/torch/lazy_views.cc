#include "backend/torch/lazy_views.h"

#include <ATen/native/MathBitsFallback.h>
#include <torch/library.h>

#include <mutex>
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
    if (device.is_cpu()) return TorchBackend::IsOrWraps(*group->getBackend(c10::kCPU));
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
    TorchFallback(kKey, kKey == c10::DispatchKey::Conjugate ? "conjugate" : "negation")
        .fallback_impl(op, keys, stack);
  }
}

template <c10::DispatchKey kKey>
void Register() {
  // Never destroyed, since that would take the kernels away from threads that outlive the exit.
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "c10d", kKey, __FILE__, __LINE__);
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

}  // namespace

void PassLazyViewsThrough() {
  static std::once_flag once;
  std::call_once(once, [] {
    Register<c10::DispatchKey::Conjugate>();
    Register<c10::DispatchKey::Negative>();
  });
}

}  // namespace shoal::torch_adapter
