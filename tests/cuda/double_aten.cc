// Replaces the CUDA kernels of torch's operators by its CPU kernels, which run on the double's
// streams and memory. Torch's allocator, streams, events and plain copies stay its own.
//
// An operator runs at once if its stream is idle. Otherwise it is queued, and the shapes of its
// results come from a trial run on zeros. Only what must see its input first waits for the stream.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tests/cuda/double.h"

namespace shoal::cuda_double {
namespace {

using Values = std::vector<c10::IValue>;

// A CUDA tensor as a kernel knows it: it keeps nothing alive.
struct Operand {
  explicit Operand(const at::Tensor& tensor)
      : address(tensor.storage().data()),
        bytes(tensor.storage().nbytes()),
        dtype(tensor.dtype()),
        sizes(tensor.sizes().vec()),
        strides(tensor.strides().vec()),
        offset(tensor.storage_offset()),
        conjugate(tensor.is_conj()),
        negative(tensor.is_neg()) {}

  // A CPU tensor with this layout, over the same memory or over zeros.
  at::Tensor OnHost(bool zeros) const {
    const c10::Storage::use_byte_size_t in_bytes;
    c10::Allocator* const allocator = c10::GetCPUAllocator();
    c10::Storage storage =
        zeros ? c10::Storage(in_bytes, bytes, allocator, true)
              : c10::Storage(in_bytes, bytes,
                             c10::DataPtr(cuda::CudaDoubleReach(address, bytes), c10::kCPU),
                             allocator, true);
    if (zeros && bytes > 0) std::memset(storage.mutable_data(), 0, bytes);
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    tensor._set_conj(conjugate);
    tensor._set_neg(negative);
    return tensor;
  }

  const void* address;
  size_t bytes;
  caffe2::TypeMeta dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset;
  bool conjugate;
  bool negative;
};

// Replaces each defined tensor in `values`, also in lists.
Values MapTensors(Values values, const std::function<at::Tensor(const at::Tensor&)>& map) {
  for (c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      value = map(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      c10::impl::GenericList list = value.toList().copy();
      const Values mapped = MapTensors(list.vec(), map);
      for (size_t i = 0; i < mapped.size(); ++i) list.set(i, mapped[i]);
      value = list;
    }
  }
  return values;
}

std::optional<size_t> IndexOf(const std::vector<at::Tensor>& tensors, const at::Tensor& wanted) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].is_same(wanted)) return i;
  }
  return std::nullopt;
}

// No mode of the caller's, nor autograd, applies to what a kernel does.
c10::impl::ForceDispatchKeyGuard AsInKernel() {
  return {c10::default_included_set,
          c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
}

// One call of an operator. In `arguments`, `stand_ins[i]` takes the place of `operands[i]`.
struct Kernel {
  struct Outcome {
    std::vector<at::Tensor> operands;
    Values results;
  };

  Outcome Run(bool on_zeros) const {
    const auto guard = AsInKernel();
    Outcome outcome;
    for (const Operand& operand : operands) outcome.operands.push_back(operand.OnHost(on_zeros));
    outcome.results = MapTensors(arguments, [&](const at::Tensor& tensor) {
      const std::optional<size_t> index = IndexOf(stand_ins, tensor);
      return index ? outcome.operands[*index] : tensor;
    });
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &outcome.results);
    return outcome;
  }

  // Stores the results that are new tensors.
  void Store(const Outcome& outcome) const {
    const auto guard = AsInKernel();
    auto next = outputs.begin();
    MapTensors(outcome.results, [&](const at::Tensor& result) {
      if (!IndexOf(outcome.operands, result) && next != outputs.end()) {
        (next++)->OnHost(false).copy_(result);
      }
      return result;
    });
  }

  c10::OperatorHandle op;
  Values arguments;
  std::vector<at::Tensor> stand_ins;
  std::vector<Operand> operands;
  std::vector<Operand> outputs;
};

bool NeedsItsInput(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
         op.hasTag(at::Tag::nondeterministic_seeded);  // The CPU's generator has one order.
}

// What the trial run gives, if the real one can be queued.
std::optional<Kernel::Outcome> Try(const Kernel& kernel) {
  try {
    return kernel.Run(true);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

bool IsPlainCopy(const at::Tensor& to, const at::Tensor& from) {
  return to.dtype() == from.dtype() && to.sizes() == from.sizes() && to.is_contiguous() &&
         from.is_contiguous() && to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
}

void RunOnCpu(const c10::OperatorHandle& op, Values* stack) {
  const Values given = torch::jit::pop(*stack, op.schema().arguments().size());
  const bool copies = op.schema().name() == "aten::copy_";
  if (at::Tensor to; copies && IsPlainCopy(to = given[0].toTensor(), given[1].toTensor())) {
    stack->emplace_back(at::native::copy_(to, given[1].toTensor(), given[2].toBool()));
    return;
  }

  Kernel kernel = {op};
  std::vector<at::Tensor> originals;
  std::optional<c10::Device> device;
  const bool writes_host = copies && given[0].toTensor().is_cpu();
  kernel.arguments = MapTensors(given, [&](const at::Tensor& tensor) {
    if (!tensor.is_cuda()) {
      const auto guard = AsInKernel();
      if (writes_host) return tensor;
      at::Tensor copy = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return copy;
    }
    TORCH_CHECK(copies || device.value_or(tensor.device()) == tensor.device(),
                "Expected all tensors to be on the same device");
    if (!device) device = tensor.device();
    if (const auto known = IndexOf(originals, tensor)) return kernel.stand_ins[*known];
    originals.push_back(tensor);
    return kernel.stand_ins.emplace_back(kernel.operands.emplace_back(tensor).OnHost(false));
  });
  for (c10::IValue& value : kernel.arguments) {
    if (value.isGenerator()) value = c10::IValue();
    if (!value.isDevice() || !value.toDevice().is_cuda()) continue;
    device = value.toDevice();
    value = c10::Device(c10::kCPU);
  }

  const c10::DeviceGuard guard(device.value());
  const OnGpu on_gpu(guard.current_device().index());
  auto* const stream = static_cast<CUstream_st*>(
      c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(guard.current_device()).native_handle());
  const StreamState state = StateOf(stream);
  const bool may_queue = (!state.idle || state.capture != 0) && !writes_host && !NeedsItsInput(op);
  const std::optional<Kernel::Outcome> trial = may_queue ? Try(kernel) : std::nullopt;
  TORCH_CHECK(trial || SynchronizeStream(stream) == 0, op.schema().name(), " can't be captured");
  const Kernel::Outcome outcome = trial ? *trial : kernel.Run(false);

  for (size_t i = 0; i < originals.size(); ++i) {
    const at::Tensor& changed = outcome.operands[i];
    if (changed.sizes() == originals[i].sizes()) continue;
    // An `out=` argument that the kernel has resized.
    kernel.operands[i] = Operand(originals[i].resize_(changed.sizes()));
    const auto in_kernel = AsInKernel();
    if (!trial) kernel.operands[i].OnHost(false).copy_(changed);
  }
  const Values results = MapTensors(outcome.results, [&](const at::Tensor& result) {
    if (const auto index = IndexOf(outcome.operands, result)) return originals[*index];
    if (writes_host) return result;
    const at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    at::Tensor output = at::empty_strided(dense.sizes(), dense.strides(),
                                          dense.options().device(guard.current_device()));
    kernel.outputs.emplace_back(output);
    return output;
  });
  stack->insert(stack->end(), results.begin(), results.end());
  if (!trial) return kernel.Store(outcome);
  Enqueue(stream, [kernel] { kernel.Store(kernel.Run(false)); });
}

bool IsReplaced(const c10::OperatorHandle& op) {
  // These run no kernel.
  static const std::set<std::string> kKept = {
      "empty",         "empty_strided",      "resize_",     "set_",
      "is_set_to",     "is_pinned",          "_pin_memory", "_efficientzerotensor",
      "record_stream", "_local_scalar_dense"};
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::") || kKept.contains(schema.name().substr(6))) return false;
  if (schema.name() == "aten::copy_") return schema.overload_name().empty();
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const bool is_view = alias != nullptr && !alias->isWrite();
  return !is_view && op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void CudaDoubleReplaceKernels() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !IsReplaced(*op)) continue;
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<&RunOnCpu>());
  }
}

}  // namespace shoal::cuda_double
