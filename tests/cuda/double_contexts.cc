#include <unistd.h>

#include <array>
#include <atomic>
#include <utility>
#include <vector>

#include "tests/cuda/double.h"

struct CUctx_st {
  int gpu;
};

namespace shoal::cuda_double {
namespace {

std::array<CUctx_st, kGpus> contexts = {{{0}, {1}, {2}, {3}}};
std::atomic<pid_t> started_by{0};
std::atomic<int> retained{0};
thread_local std::vector<CUctx_st*> context_stack;
thread_local bool in_host_function = false;
thread_local int capture_mode = 0;

}  // namespace

int CurrentGpu() {
  Require(!in_host_function, "a host function must not call CUDA");
  return context_stack.empty() || started_by != getpid() ? -1 : context_stack.back()->gpu;
}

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
  fake::SynchronizeGpu(fake::CurrentGpu());
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, fake::capture_mode);
  return 0;
}

}  // namespace shoal::cuda
