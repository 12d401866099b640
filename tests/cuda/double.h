// A test double of the CUDA driver, of the CUDA runtime and of NCCL, built as libraries with their
// names. The C++ tests load the first and the last, and torch's CUDA build runs on all three.
//
// It has four GPUs. Their streams are threads that run a little behind the caller, and can be
// captured into graphs. Their memory is shared between processes and faults if the host touches it,
// and Shoal's kernel is the real source on CPU threads. What NVIDIA documents as an error returns
// one, and what it leaves undefined aborts.
//
// CUDA_DOUBLE_FAULT plants a fault: `wrong_values` in the kernel's output, `no_peer_access`, or
// `nccl_error`.

#ifndef SHOAL_TESTS_CUDA_DOUBLE_H_
#define SHOAL_TESTS_CUDA_DOUBLE_H_

#include <fcntl.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/driver.h"

#pragma GCC visibility push(default)

namespace shoal::cuda {
extern "C" {
#define SHOAL_DECLARE(name, ...) int name(__VA_ARGS__);
SHOAL_CUDA_FUNCTIONS(SHOAL_DECLARE)
#undef SHOAL_DECLARE

// The driver's functions that only torch calls.
int cuCtxGetCurrent(CUctx_st** context);
int cuCtxSetCurrent(CUctx_st* context);
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active);
int cuDeviceGetAttribute(int* value, int attribute, int device);

// For tests. The GPUs that have a context, a bit each, or -1 before cuInit.
int CudaDoubleContexts();
// How many allocations of other processes are open, and how many of its own this one has.
int CudaDoubleOpenHandles();
int CudaDoubleAllocations();
// Where the host can reach device or pinned memory. Aborts unless all of the range is valid.
std::byte* CudaDoubleReach(const void* address, size_t bytes);
// Holds back what `stream` gets next until a file exists.
void CudaDoubleHold(CUstream_st* stream, int gpu, const char* path);
}
}  // namespace shoal::cuda

namespace shoal::cuda_double {

// The current context's GPU, or -1 where a call is not allowed: with no context, inside a host
// function, or in a forked child.
int CurrentGpu();

// Makes a GPU's context current for a scope, and starts the driver if need be.
class [[nodiscard]] OnGpu {
 public:
  explicit OnGpu(int gpu);
  ~OnGpu();
};
CUctx_st* ContextOf(int gpu);

// Aborts unless `stream` is one of the current GPU's. Work that is captured may run many times.
void Enqueue(CUstream_st* stream, std::function<void()> work);

struct StreamState {
  int gpu;
  int priority;
  bool idle;
  uint64_t capture;  // Its number, or 0.
};
StreamState StateOf(CUstream_st* stream);

// Waits for all of a GPU's streams, or for one.
void SynchronizeGpu(int gpu);
int SynchronizeStream(CUstream_st* stream);

// The work that was captured, in the order in which it was issued.
using Graph = std::vector<std::function<void()>>;
int BeginCapture(CUstream_st* stream, int mode);
int EndCapture(CUstream_st* stream, Graph& graph);

// For a call that a capture may forbid, such as an allocation. An error spoils that capture.
int CheckCaptureMode();

// The GPU of device memory, -1 for pinned memory, and nothing for any other.
std::optional<int> GpuOfMemory(const void* address);

}  // namespace shoal::cuda_double

#pragma GCC visibility pop

namespace shoal::cuda_double {

inline constexpr int kGpus = 4;
inline constexpr int kInvalidValue = 1;
inline constexpr int kInvalidContext = 201;
inline constexpr int kInvalidHandle = 400;
inline constexpr int kCaptureUnsupported = 900;
inline constexpr size_t kGpuBytes = size_t{1} << 30;

inline void Require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "CUDA double: %s\n", rule);
  std::abort();
}

inline bool Planted(std::string_view fault) {
  const char* planted = std::getenv("CUDA_DOUBLE_FAULT");
  return planted != nullptr && planted == fault;
}

// A descriptor of another process of the same test, or -1.
inline int OpenPeersDescriptor(pid_t process, int fd) {
  const std::string path = "/proc/" + std::to_string(process) + "/fd/" + std::to_string(fd);
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

// Marks this thread as running a host function, or not.
void SetInHostFunction(bool inside);

// What cuThreadExchangeStreamCaptureMode last set.
int CaptureModeOfThread();

}  // namespace shoal::cuda_double

#define SHOAL_NEEDS_CONTEXT() \
  if (::shoal::cuda_double::CurrentGpu() < 0) return ::shoal::cuda_double::kInvalidContext

#endif  // SHOAL_TESTS_CUDA_DOUBLE_H_
