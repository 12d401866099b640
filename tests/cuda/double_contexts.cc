#include <unistd.h>

#include <array>
#include <atomic>
#include <utility>

#include "tests/cuda/double.h"

struct CUctx_st {
  int gpu;
};

namespace shoal::cuda_double {
namespace {

std::array<CUctx_st, kGpus> contexts = {{{0}, {1}, {2}, {3}}};
std::atomic<pid_t> started_by{0};
std::atomic<int> retained{0};

// It has no destructor, since those of torch's own thread-locals and statics still call CUDA.
struct ContextStack {
  std::array<CUctx_st*, 16> entries;
  size_t depth;

  bool empty() const { return depth == 0; }
  CUctx_st*& back() { return entries.at(depth - 1); }
  void push_back(CUctx_st* context) { entries.at(depth++) = context; }
  void pop_back() { --depth; }
};

thread_local ContextStack context_stack;
thread_local bool in_host_function = false;
thread_local int capture_mode = 0;

}  // namespace

int CurrentGpu() {
  Require(!in_host_function, "a host function must not call CUDA");
  return context_stack.empty() || started_by != getpid() ? -1 : context_stack.back()->gpu;
}

CUctx_st* ContextOf(int gpu) {
  Require(cuda::cuInit(0) == 0, "CUDA was used in a child of a process that had started it");
  retained |= 1 << gpu;
  return &contexts.at(gpu);
}

OnGpu::OnGpu(int gpu) { context_stack.push_back(ContextOf(gpu)); }
OnGpu::~OnGpu() { context_stack.pop_back(); }

int CaptureModeOfThread() { return capture_mode; }

void SetInHostFunction(bool inside) { in_host_function = inside; }

}  // namespace shoal::cuda_double

namespace shoal::cuda {

namespace fake = cuda_double;

int CudaDoubleContexts() { return fake::started_by == 0 ? -1 : fake::retained.load(); }

int cuInit(unsigned flags) {
  constexpr int kNotInitialized = 3;
  pid_t first = 0;
  if (flags != 0) return fake::kInvalidValue;
  return fake::started_by.compare_exchange_strong(first, getpid()) || first == getpid()
             ? 0
             : kNotInitialized;
}

int cuGetErrorString(int /*error*/, const char** text) {
  *text = "refused by the double";
  return 0;
}

int cuDeviceGetCount(int* count) {
  *count = fake::kGpus;
  return 0;
}

// Not the index, so that a mix-up of the two shows.
int cuDeviceGet(int* device, int index) {
  *device = 100 + index;
  return index >= 0 && index < fake::kGpus ? 0 : fake::kInvalidValue;
}

int cuDeviceGetUuid_v2(Uuid* uuid, int device) {
  uuid->fill(device);
  return 0;
}

int cuDevicePrimaryCtxRetain(CUctx_st** context, int device) {
  *context = &fake::contexts.at(device - 100);
  fake::retained |= 1 << (*context)->gpu;
  return 0;
}

// Torch passes an index, and never asks cuDeviceGet.
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = fake::retained >> device % 100 & 1;
  return 0;
}

int cuDeviceGetAttribute(int* value, int /*attribute*/, int /*device*/) {
  *value = 0;
  return 0;
}

int cuCtxGetCurrent(CUctx_st** context) {
  *context = fake::context_stack.empty() ? nullptr : fake::context_stack.back();
  return 0;
}

int cuCtxSetCurrent(CUctx_st* context) {
  if (!fake::context_stack.empty()) fake::context_stack.pop_back();
  if (context != nullptr) fake::context_stack.push_back(context);
  return 0;
}

int cuCtxPushCurrent_v2(CUctx_st* context) {
  fake::context_stack.push_back(context);
  return 0;
}

int cuCtxPopCurrent_v2(CUctx_st** context) {
  if (fake::context_stack.empty()) return fake::kInvalidContext;
  *context = fake::context_stack.back();
  fake::context_stack.pop_back();
  return 0;
}

int cuCtxSynchronize() {
  SHOAL_NEEDS_CONTEXT();
  if (const int code = fake::CheckCaptureMode()) return code;
  fake::SynchronizeGpu(fake::CurrentGpu());
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, fake::capture_mode);
  return 0;
}

}  // namespace shoal::cuda
