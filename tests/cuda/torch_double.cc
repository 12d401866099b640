// Gives a CPU build of torch a CUDA device, over double.h: tensors that can be made, viewed and
// copied, on streams that really run behind the caller. It also stands in for ProcessGroupNCCL.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "cuda/gpu.h"
#include "stream/stream.h"

namespace shoal::testing {
namespace {

thread_local c10::DeviceIndex current_gpu = 0;
thread_local std::array<c10::StreamId, 4> current_streams = {};

c10::Device Resolve(std::optional<c10::Device> device) {
  return device && device->has_index() ? *device : c10::Device(c10::kCUDA, current_gpu);
}

// A stream's id is its handle.
Stream Unwrap(const c10::Stream& stream) {
  return Stream::FromCuda(stream.device_index(), reinterpret_cast<CUstream_st*>(stream.id()));
}

void Check(const absl::Status& status) { TORCH_CHECK(status.ok(), status.message()); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return current_streams.size(); }
  Device getDevice() const override { return Resolve({}); }
  void setDevice(Device device) const override { current_gpu = Resolve(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, std::exchange(current_gpu, Resolve(device).index())};
  }

  c10::Stream getStream(Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, Resolve(device),
                       current_streams[Resolve(device).index()]);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return previous;
  }
  c10::Stream getNewStream(Device device, int priority) const override {
    const auto* kept = new Stream(Stream::Cuda(Resolve(device).index(), priority).value());
    return c10::Stream(c10::Stream::UNSAFE, Resolve(device),
                       reinterpret_cast<c10::StreamId>(kept->cuda_handle()));
  }
  c10::Stream getStreamFromGlobalPool(Device device, bool /*high*/) const override {
    return getNewStream(device, 0);
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return Unwrap(stream).cuda_handle();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Check(Unwrap(stream).Record().Synchronize(Deadline::Never()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event(Unwrap(stream).Record())));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr)
      Check(Unwrap(stream).Wait(*static_cast<Event*>(event), Deadline::Never()));
  }
  bool queryEvent(void* event) const override { return static_cast<Event*>(event)->Query(); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

// It never frees.
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    cuda::Address address = 0;
    if (bytes > 0)
      Check(SHOAL_CUDA(*cuda::Gpu::Get(current_gpu).value(), cuMemAlloc_v2, &address, bytes));
    return {cuda::PointerTo(address), Resolve({})};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not needed"); }
};

at::Tensor EmptyStrided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                        std::optional<c10::Device> device, std::optional<bool>) {
  static auto* const allocator = new Allocator;
  const c10::DeviceGuard guard(Resolve(device));
  return at::detail::empty_strided_generic(sizes, strides, allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           dtype.value_or(c10::kFloat));
}

at::Tensor Empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<c10::MemoryFormat>) {
  return EmptyStrided(sizes, c10::contiguous_strides(sizes), dtype, layout, device, pinned);
}

// Makes a CPU tensor over the same elements, when it is called. It does not hold the tensor.
std::function<at::Tensor()> Borrower(const at::Tensor& tensor) {
  static const auto reach =
      reinterpret_cast<void* (*)(const void*, size_t)>(dlsym(RTLD_DEFAULT, "CudaDoubleReach"));
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return
      [=, data = tensor.data_ptr(), sizes = tensor.sizes().vec(), strides = tensor.strides().vec(),
       dtype = tensor.scalar_type(), on_gpu = tensor.is_cuda()] {
        return at::from_blob(on_gpu ? reach(data, bytes) : data, sizes, strides, dtype);
      };
}

at::Tensor& Copy(at::Tensor& to, const at::Tensor& from, bool /*non_blocking*/) {
  if (to.numel() == 0) return to;
  const c10::Stream stream = Guard().getStream(to.is_cuda() ? to.device() : from.device());
  Check(Unwrap(stream).Enqueue([target = Borrower(to), source = Borrower(from)] {
    target().copy_(source());
    return absl::OkStatus();
  }));
  if (to.is_cpu() || from.is_cpu()) stream.synchronize();
  return to;
}

std::vector<std::string> calls;

void RecordStream(at::Tensor& /*tensor*/, c10::Stream /*stream*/) {
  calls.emplace_back("record_stream");
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", Empty);
  m.impl("empty_strided", EmptyStrided);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("copy_", Copy);
  m.impl("record_stream", RecordStream);
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Ends when `finish_nccl` is called.
std::atomic<int> finishes = 0;

struct RecordedWork final : c10d::Work {
  bool isCompleted() override { return finishes > begun; }
  bool wait(std::chrono::milliseconds) override { return true; }
  void synchronize() override { calls.emplace_back("synchronize"); }
  const int begun = finishes;
};

// Notes each call, and moves nothing.
struct Recorder final : c10d::Backend {
  using Backend::Backend;
  using Tensor = at::Tensor;
  using Tensors = std::vector<Tensor>;
  using Lists = std::vector<Tensors>;
  using Rows = std::vector<int64_t>;

#define SHOAL_RECORD(name, ...)                               \
  c10::intrusive_ptr<c10d::Work> name(__VA_ARGS__) override { \
    calls.emplace_back(#name);                                \
    return c10::make_intrusive<RecordedWork>();               \
  }
  SHOAL_RECORD(allreduce, Tensors&, const c10d::AllreduceOptions&)
  SHOAL_RECORD(allreduce_coalesced, Tensors&, const c10d::AllreduceCoalescedOptions&)
  SHOAL_RECORD(reduce, Tensors&, const c10d::ReduceOptions&)
  SHOAL_RECORD(broadcast, Tensors&, const c10d::BroadcastOptions&)
  SHOAL_RECORD(allgather, Lists&, Tensors&, const c10d::AllgatherOptions&)
  SHOAL_RECORD(gather, Lists&, Tensors&, const c10d::GatherOptions&)
  SHOAL_RECORD(scatter, Tensors&, Lists&, const c10d::ScatterOptions&)
  SHOAL_RECORD(reduce_scatter, Tensors&, Lists&, const c10d::ReduceScatterOptions&)
  SHOAL_RECORD(alltoall, Tensors&, Tensors&, const c10d::AllToAllOptions&)
  SHOAL_RECORD(_allgather_base, Tensor&, Tensor&, const c10d::AllgatherOptions&)
  SHOAL_RECORD(_reduce_scatter_base, Tensor&, Tensor&, const c10d::ReduceScatterOptions&)
  SHOAL_RECORD(alltoall_base, Tensor&, Tensor&, Rows&, Rows&, const c10d::AllToAllOptions&)
  SHOAL_RECORD(allgather_into_tensor_coalesced, Tensors&, Tensors&, const c10d::AllgatherOptions&)
  SHOAL_RECORD(reduce_scatter_tensor_coalesced, Tensors&, Tensors&,
               const c10d::ReduceScatterOptions&)
  SHOAL_RECORD(barrier, const c10d::BarrierOptions&)
  SHOAL_RECORD(send, Tensors&, int, int)
  SHOAL_RECORD(recv, Tensors&, int, int)
  SHOAL_RECORD(endCoalescing)

  void startCoalescing() override { calls.emplace_back("startCoalescing"); }
  void abort() override { calls.emplace_back("abort"); }
  void shutdown() override { calls.emplace_back("shutdown"); }
  void setTimeout(std::chrono::milliseconds timeout) override {
    calls.push_back("setTimeout " + std::to_string(timeout.count()));
  }
};

}  // namespace

PYBIND11_MODULE(torch_double, module) {
  pybind11::class_<Recorder, c10d::Backend, c10::intrusive_ptr<Recorder>>(module, "Recorder")
      .def(pybind11::init<int, int>());
  module.def("take_calls", [] { return std::exchange(calls, {}); });
  module.def("finish_nccl", [] { ++finishes; });
  module.def("keep_busy", [](c10::Device device, double seconds) {
    Check(Unwrap(Guard().getStream(device)).Enqueue([seconds] {
      std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
      return absl::OkStatus();
    }));
  });
}

}  // namespace shoal::testing
