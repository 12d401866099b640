// The CUDA runtime, as far as torch needs it, on top of the driver's double. Torch's own kernels
// can't run here: double_aten.cc replaces them.

#include "tests/cuda/double_runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "tests/cuda/double.h"

namespace shoal::cuda {
namespace {

namespace fake = cuda_double;

constexpr int kRuntimeVersion = 13020;
constexpr int kComputeCapability = 9;
constexpr int kInvalidDevice = 101;
constexpr int kInvalidValue = fake::kInvalidValue;

thread_local int last_error = 0;

int Remember(int code) {
  if (code != 0) last_error = code;
  return code;
}

// As in the real runtime, a thread that has chosen no GPU gets a context on the first.
int EnterGpu() {
  if (fake::CurrentGpu() < 0) cuCtxSetCurrent(fake::ContextOf(0));
  return fake::CurrentGpu();
}

template <typename Function, typename... Arguments>
int Call(Function function, Arguments... arguments) {
  EnterGpu();
  return Remember(function(arguments...));
}

// The runtime takes a stream of any GPU for all but a kernel.
template <typename Function, typename... Arguments>
int CallOn(CUstream_st* stream, Function function, Arguments... arguments) {
  EnterGpu();
  const fake::OnGpu on_gpu(fake::StateOf(stream).gpu);
  return Remember(function(arguments...));
}

int Give(auto* result, auto value) {
  if (result != nullptr) *result = value;
  return 0;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Libraries call these while they are loaded.
void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

int cudaGetLastError() { return std::exchange(last_error, 0); }
int cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(int /*code*/) { return "cudaErrorOfTheDouble"; }

const char* cudaGetErrorString(int code) {
  return code >= fake::kCaptureUnsupported ? "not allowed during a capture"
                                           : "refused by the double";
}

int cudaDriverGetVersion(int* version) { return Give(version, kRuntimeVersion); }
int cudaRuntimeGetVersion(int* version) { return Give(version, kRuntimeVersion); }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                     uint64_t /*flags*/, int* missing) {
  *function = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str());
  if (*function == nullptr) *function = dlsym(RTLD_DEFAULT, name);
  return Give(missing, *function == nullptr);
}

// Devices.

int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaGetDevice(int* gpu) { return Give(gpu, std::max(fake::CurrentGpu(), 0)); }
int cudaDeviceSynchronize() { return Call(cuCtxSynchronize); }
int cudaDeviceCanAccessPeer(int* can, int /*gpu*/, int /*peer*/) { return Give(can, 0); }

int cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= fake::kGpus) return Remember(kInvalidDevice);
  return cuCtxSetCurrent(fake::ContextOf(gpu));
}

int cudaGetDeviceProperties(fake::DeviceProperties* properties, int gpu) {
  *properties = {.name = {"CUDA double"},
                 .memory = fake::kGpuBytes,
                 .warp_size = 32,
                 .threads_per_block = 1024,
                 .major = kComputeCapability,
                 .multiprocessors = 8};
  int device = 0;
  return Remember(cuDeviceGet(&device, gpu) | cuDeviceGetUuid_v2(&properties->uuid, device));
}

int cudaDeviceGetAttribute(int* value, int attribute, int /*gpu*/) {
  constexpr int kComputeCapabilityMajor = 75;
  return Give(value, attribute == kComputeCapabilityMajor ? kComputeCapability : 0);
}

int cudaDeviceGetPCIBusId(char* text, int size, int gpu) {
  std::snprintf(text, size, "0000:%02x:00.0", gpu + 1);
  return 0;
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return Give(least, 0) | Give(greatest, -5);
}

// Memory.

int cudaMemGetInfo(size_t* free, size_t* total) {
  return Give(free, fake::kGpuBytes) | Give(total, fake::kGpuBytes);
}

int cudaMalloc(Address* address, size_t size) {
  return size == 0 ? Give(address, 0) : Call(cuMemAlloc_v2, address, size);
}

int cudaFree(Address address) {
  return address == 0 ? Call(fake::CheckCaptureMode) : Call(cuMemFree_v2, address);
}

int cudaHostRegister(void* data, size_t size, unsigned flags) {
  return Call(cuMemHostRegister_v2, data, size, flags);
}

int cudaHostUnregister(void* data) { return Call(cuMemHostUnregister, data); }

int cudaHostAlloc(void** data, size_t size, unsigned /*flags*/) {
  if (posix_memalign(data, 4096, size) != 0) return Remember(kOutOfMemory);
  return cudaHostRegister(*data, size, 0);
}

int cudaFreeHost(void* data) {
  const int code = cudaHostUnregister(data);
  if (code == 0) std::free(data);
  return code;
}

int cudaPointerGetAttributes(fake::PointerAttributes* attributes, const void* address) {
  enum : uint8_t { kUnregistered, kHost, kDevice };
  const std::optional<int> gpu = fake::GpuOfMemory(address);
  if (!gpu) return Give(attributes, fake::PointerAttributes{kUnregistered, -2, nullptr, address});
  if (*gpu < 0) return Give(attributes, fake::PointerAttributes{kHost, 0, address, address});
  return Give(attributes, fake::PointerAttributes{kDevice, *gpu, address, nullptr});
}

int cudaMemcpyAsync(Address to, Address from, size_t bytes, int /*kind*/, CUstream_st* stream) {
  return bytes == 0 ? 0 : CallOn(stream, cuMemcpyAsync, to, from, bytes, stream);
}

int cudaMemcpyPeerAsync(Address to, int /*gpu*/, Address from, int /*gpu*/, size_t bytes,
                        CUstream_st* stream) {
  return cudaMemcpyAsync(to, from, bytes, 0, stream);
}

int cudaMemcpy(Address to, Address from, size_t bytes, int kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr) | Call(fake::SynchronizeStream, nullptr);
}

int cudaMemsetAsync(Address address, int value, size_t bytes, CUstream_st* stream) {
  return bytes == 0 ? 0 : CallOn(stream, cuMemsetD8Async, address, value, bytes, stream);
}

int cudaMemset(Address address, int value, size_t bytes) {
  return cudaMemsetAsync(address, value, bytes, nullptr);
}

int cudaIpcGetMemHandle(IpcHandle* handle, Address address) {
  return Call(cuIpcGetMemHandle, handle, address);
}

int cudaIpcOpenMemHandle(Address* address, IpcHandle handle, unsigned flags) {
  return Call(cuIpcOpenMemHandle_v2, address, handle, flags);
}

int cudaIpcCloseMemHandle(Address address) { return Call(cuIpcCloseMemHandle, address); }

// Streams.

int cudaStreamCreateWithPriority(CUstream_st** stream, unsigned flags, int priority) {
  return Call(cuStreamCreateWithPriority, stream, flags, priority);
}

int cudaStreamCreateWithFlags(CUstream_st** stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

int cudaStreamDestroy(CUstream_st* stream) { return Call(cuStreamDestroy_v2, stream); }

int cudaStreamGetPriority(CUstream_st* stream, int* priority) {
  return Call([&] { return Give(priority, fake::StateOf(stream).priority); });
}

int cudaStreamSynchronize(CUstream_st* stream) {
  return Call(fake::CheckCaptureMode) | Call(fake::SynchronizeStream, stream);
}

int cudaStreamQuery(CUstream_st* stream) {
  EnterGpu();
  const fake::StreamState state = fake::StateOf(stream);
  if (state.capture != 0) return cudaStreamSynchronize(stream);  // Which refuses.
  return state.idle ? 0 : kNotReady;
}

int cudaStreamWaitEvent(CUstream_st* stream, CUevent_st* event, unsigned flags) {
  return CallOn(stream, cuStreamWaitEvent, stream, event, flags);
}

int cudaLaunchHostFunc(CUstream_st* stream, void (*function)(void*), void* argument) {
  return CallOn(stream, cuLaunchHostFunc, stream, function, argument);
}

// Events.

int cudaEventCreateWithFlags(CUevent_st** event, unsigned flags) {
  return Call(cuEventCreate, event, flags);
}

int cudaEventCreate(CUevent_st** event) { return cudaEventCreateWithFlags(event, 0); }
int cudaEventDestroy(CUevent_st* event) { return Call(cuEventDestroy_v2, event); }

int cudaEventRecord(CUevent_st* event, CUstream_st* stream) {
  return CallOn(stream, cuEventRecord, event, stream);
}

int cudaEventRecordWithFlags(CUevent_st* event, CUstream_st* stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

int cudaEventQuery(CUevent_st* event) {
  EnterGpu();
  const int code = cuEventQuery(event);
  return code == kNotReady ? code : Remember(code);
}

int cudaEventSynchronize(CUevent_st* event) {
  int code = 0;
  while ((code = cudaEventQuery(event)) == kNotReady) {
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
  return code;
}

int cudaEventElapsedTime(float* milliseconds, CUevent_st* /*start*/, CUevent_st* /*end*/) {
  return Give(milliseconds, 1);
}

int cudaIpcGetEventHandle(IpcHandle* handle, CUevent_st* event) {
  return Call(cuIpcGetEventHandle, handle, event);
}

int cudaIpcOpenEventHandle(CUevent_st** event, IpcHandle handle) {
  return Call(cuIpcOpenEventHandle, event, handle);
}

// Graphs.

int cudaThreadExchangeStreamCaptureMode(int* mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}

int cudaStreamBeginCapture(CUstream_st* stream, int mode) {
  return Call(fake::BeginCapture, stream, mode);
}

int cudaStreamIsCapturing(CUstream_st* stream, int* status) {
  return Call(cuStreamIsCapturing, stream, status);
}

// A capture's graph does not exist until its end, so a token stands for it.
int cudaStreamGetCaptureInfo(CUstream_st* stream, int* status, uint64_t* number, uintptr_t* graph,
                             void** nodes, void** edges, size_t* count) {
  EnterGpu();
  const uint64_t capture = fake::StateOf(stream).capture;
  return Give(status, capture != 0) | Give(number, capture) | Give(graph, capture) |
         Give(nodes, nullptr) | Give(edges, nullptr) | Give(count, 0);
}

int cudaStreamEndCapture(CUstream_st* stream, fake::Graph** graph) {
  auto made = std::make_unique<fake::Graph>();
  const int code = Call(fake::EndCapture, stream, std::ref(*made));
  *graph = code == 0 ? made.release() : nullptr;
  return code;
}

int cudaGraphGetNodes(fake::Graph* graph, void* nodes, size_t* count) {
  return nodes != nullptr ? Remember(kInvalidValue) : Give(count, graph->size());
}

int cudaGraphInstantiateWithFlags(fake::Graph** instance, fake::Graph* graph, uint64_t /*flags*/) {
  return Give(instance, new fake::Graph(*graph));
}

int cudaGraphLaunch(fake::Graph* instance, CUstream_st* stream) {
  EnterGpu();
  for (const std::function<void()>& work : *instance) fake::Enqueue(stream, work);
  return 0;
}

int cudaGraphDestroy(fake::Graph* graph) {
  delete graph;
  return 0;
}

int cudaGraphExecDestroy(fake::Graph* instance) { return cudaGraphDestroy(instance); }

// What a graph is given to own is never released.
int cudaUserObjectCreate(void** object, void* pointer) { return Give(object, pointer); }
int cudaUserObjectRelease() { return 0; }
int cudaGraphRetainUserObject() { return 0; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shoal::cuda
