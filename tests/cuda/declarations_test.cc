// Compares Shoal's declarations of CUDA's and NCCL's interfaces with NVIDIA's headers.

#include <cuda.h>
#include <driver_types.h>
#include <nccl.h>

#include <array>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "collectives/nccl/library.h"
#include "cuda/driver.h"
#include "gtest/gtest.h"
#include "tests/cuda/double_runtime.h"

namespace shoal {
namespace {

// Whether two types are passed alike, and what they point to is laid out alike.
template <typename A, typename B>
constexpr bool Alike() {
  if constexpr (std::is_same_v<A, B> ||
                (std::is_same_v<A, nccl::Config> && std::is_same_v<B, ncclConfig_t>)) {
    return true;
  } else if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    return Alike<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  } else {
    return sizeof(A) == sizeof(B) && std::is_class_v<A> == std::is_class_v<B> &&
           !std::is_pointer_v<A> && !std::is_pointer_v<B>;
  }
}

template <typename R, typename... Ours, typename S, typename... Theirs>
constexpr bool SameSignature(R (* /*ours*/)(Ours...), S (* /*theirs*/)(Theirs...)) {
  return Alike<R, S>() && (Alike<Ours, Theirs>() && ...);
}

// The header renames a function by a macro when a newer version of it is the one to call.
#define SHOAL_EXPANDED(name) #name
#define SHOAL_COMPARE(name, ...)             \
  EXPECT_STREQ(#name, SHOAL_EXPANDED(name)); \
  EXPECT_TRUE(SameSignature(ours.name, std::add_pointer_t<decltype(name)>())) << #name;

TEST(Declarations, MatchTheDriver) {
  const cuda::Driver ours = {};
  SHOAL_CUDA_FUNCTIONS(SHOAL_COMPARE)
  EXPECT_EQ(cuda::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(cuda::kNotReady, CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cuda::kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
  EXPECT_EQ(cuda::kEventDisableTiming, CU_EVENT_DISABLE_TIMING);
  EXPECT_EQ(cuda::kEventInterprocess, CU_EVENT_INTERPROCESS);
  EXPECT_EQ(cuda::kIpcLazyPeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  EXPECT_EQ(cuda::kRegisterPortable, CU_MEMHOSTREGISTER_PORTABLE);
  EXPECT_EQ(cuda::kRegisterDeviceMap, CU_MEMHOSTREGISTER_DEVICEMAP);
  EXPECT_EQ(cuda::kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
}

TEST(Declarations, MatchNccl) {
  const nccl::Functions ours = {};
  SHOAL_NCCL_FUNCTIONS(SHOAL_COMPARE)
  EXPECT_EQ(nccl::kInProgress, ncclInProgress);
  const auto numbers = [](auto... values) { return std::array{static_cast<int>(values)...}; };
  using enum nccl::Op;
  using enum nccl::Type;
  EXPECT_EQ(numbers(kSum, kProduct, kMax, kMin, kAvg),
            numbers(ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg));
  EXPECT_EQ(numbers(kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kFloat16, kFloat32, kFloat64,
                    kBFloat16),
            numbers(ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat16,
                    ncclFloat32, ncclFloat64, ncclBfloat16));

  const ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  EXPECT_EQ(nccl::Config().magic, theirs.magic);
  EXPECT_EQ(nccl::Config().version, NCCL_VERSION(2, 14, 0));
  EXPECT_EQ(nccl::Config().unset, theirs.cgaClusterSize);
  EXPECT_EQ(offsetof(nccl::Config, version), offsetof(ncclConfig_t, version));
  EXPECT_EQ(offsetof(nccl::Config, blocking), offsetof(ncclConfig_t, blocking));
}

TEST(Declarations, OfTheDoubleMatchTheRuntime) {
  using cuda_double::DeviceProperties;
  EXPECT_EQ(offsetof(DeviceProperties, uuid), offsetof(cudaDeviceProp, uuid));
  EXPECT_EQ(offsetof(DeviceProperties, memory), offsetof(cudaDeviceProp, totalGlobalMem));
  EXPECT_EQ(offsetof(DeviceProperties, warp_size), offsetof(cudaDeviceProp, warpSize));
  EXPECT_EQ(offsetof(DeviceProperties, major), offsetof(cudaDeviceProp, major));
  EXPECT_EQ(offsetof(DeviceProperties, multiprocessors),
            offsetof(cudaDeviceProp, multiProcessorCount));
  EXPECT_EQ(offsetof(cuda_double::PointerAttributes, on_host),
            offsetof(cudaPointerAttributes, hostPointer));
}

}  // namespace
}  // namespace shoal
