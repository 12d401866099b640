// The part of the CUDA driver's interface that Shoal calls. It is declared here so that a build
// needs no toolkit. tests/cuda/declarations_test.cc compares it with NVIDIA's header.

#ifndef SHOAL_CUDA_DRIVER_H_
#define SHOAL_CUDA_DRIVER_H_

#include <array>
#include <cstddef>
#include <cstdint>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace shoal::cuda {

using Uuid = std::array<uint8_t, 16>;
using IpcHandle = std::array<uint8_t, 64>;  // Of memory, or of an event.
using Address = uint64_t;

inline Address AddressOf(const void* pointer) { return reinterpret_cast<Address>(pointer); }
inline std::byte* PointerTo(Address address) { return reinterpret_cast<std::byte*>(address); }

inline constexpr int kOutOfMemory = 2;
inline constexpr int kNotReady = 600;

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kEventInterprocess = 4;
inline constexpr unsigned kIpcLazyPeerAccess = 1;
inline constexpr unsigned kRegisterPortable = 1;
inline constexpr unsigned kRegisterDeviceMap = 2;
inline constexpr int kCaptureModeRelaxed = 2;

// Each by its exported name, then its parameters. All return an error code.
#define SHOAL_CUDA_FUNCTIONS(F)                                                             \
  F(cuCtxPopCurrent_v2, CUctx_st**)                                                         \
  F(cuCtxPushCurrent_v2, CUctx_st*)                                                         \
  F(cuCtxSynchronize)                                                                       \
  F(cuDeviceGet, int*, int)                                                                 \
  F(cuDeviceGetCount, int*)                                                                 \
  F(cuDeviceGetUuid_v2, Uuid*, int)                                                         \
  F(cuDevicePrimaryCtxRetain, CUctx_st**, int)                                              \
  F(cuEventCreate, CUevent_st**, unsigned)                                                  \
  F(cuEventDestroy_v2, CUevent_st*)                                                         \
  F(cuEventQuery, CUevent_st*)                                                              \
  F(cuEventRecord, CUevent_st*, CUstream_st*)                                               \
  F(cuGetErrorString, int, const char**)                                                    \
  F(cuInit, unsigned)                                                                       \
  F(cuIpcCloseMemHandle, Address)                                                           \
  F(cuIpcGetEventHandle, IpcHandle*, CUevent_st*)                                           \
  F(cuIpcGetMemHandle, IpcHandle*, Address)                                                 \
  F(cuIpcOpenEventHandle, CUevent_st**, IpcHandle)                                          \
  F(cuIpcOpenMemHandle_v2, Address*, IpcHandle, unsigned)                                   \
  F(cuLaunchHostFunc, CUstream_st*, void (*)(void*), void*)                                 \
  F(cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, CUstream_st*, void**, void**)                                                 \
  F(cuMemAlloc_v2, Address*, size_t)                                                        \
  F(cuMemFree_v2, Address)                                                                  \
  F(cuMemHostGetDevicePointer_v2, Address*, void*, unsigned)                                \
  F(cuMemHostRegister_v2, void*, size_t, unsigned)                                          \
  F(cuMemHostUnregister, void*)                                                             \
  F(cuMemcpyAsync, Address, Address, size_t, CUstream_st*)                                  \
  F(cuMemsetD8Async, Address, unsigned char, size_t, CUstream_st*)                          \
  F(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                               \
  F(cuModuleLoadData, CUmod_st**, const void*)                                              \
  F(cuModuleUnload, CUmod_st*)                                                              \
  F(cuStreamCreateWithPriority, CUstream_st**, unsigned, int)                               \
  F(cuStreamDestroy_v2, CUstream_st*)                                                       \
  F(cuStreamIsCapturing, CUstream_st*, int*)                                                \
  F(cuStreamWaitEvent, CUstream_st*, CUevent_st*, unsigned)                                 \
  F(cuThreadExchangeStreamCaptureMode, int*)

struct Driver {
#define SHOAL_MEMBER(name, ...) int (*name)(__VA_ARGS__);
  SHOAL_CUDA_FUNCTIONS(SHOAL_MEMBER)
#undef SHOAL_MEMBER
};

}  // namespace shoal::cuda

#endif  // SHOAL_CUDA_DRIVER_H_
