// The part of NCCL's interface that Shoal calls, declared like that of cuda/driver.h.

#ifndef SHOAL_COLLECTIVES_NCCL_LIBRARY_H_
#define SHOAL_COLLECTIVES_NCCL_LIBRARY_H_

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"

struct CUstream_st;
struct ncclComm;

namespace shoal::nccl {

using UniqueId = std::array<uint8_t, 128>;

inline constexpr int kInProgress = 7;

enum Op : uint8_t { kSum, kProduct, kMax, kMin, kAvg };

enum Type : uint8_t {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBFloat16,
};

// The settings as NCCL 2.14 had them. Later versions go by `size` and `version`, and add defaults.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
  int unset = INT_MIN;
};

// Each by its name, its result and its parameters.
#define SHOAL_NCCL_FUNCTIONS(F)                                                            \
  F(ncclAllGather, int, const void*, void*, size_t, int, ncclComm*, CUstream_st*)          \
  F(ncclAllReduce, int, const void*, void*, size_t, int, int, ncclComm*, CUstream_st*)     \
  F(ncclBroadcast, int, const void*, void*, size_t, int, int, ncclComm*, CUstream_st*)     \
  F(ncclCommAbort, int, ncclComm*)                                                         \
  F(ncclCommDestroy, int, ncclComm*)                                                       \
  F(ncclCommFinalize, int, ncclComm*)                                                      \
  F(ncclCommGetAsyncError, int, ncclComm*, int*)                                           \
  F(ncclCommInitRankConfig, int, ncclComm**, int, UniqueId, int, Config*)                  \
  F(ncclGetErrorString, const char*, int)                                                  \
  F(ncclGetLastError, const char*, ncclComm*)                                              \
  F(ncclGetUniqueId, int, UniqueId*)                                                       \
  F(ncclGroupEnd, int)                                                                     \
  F(ncclGroupStart, int)                                                                   \
  F(ncclRecv, int, void*, size_t, int, int, ncclComm*, CUstream_st*)                       \
  F(ncclReduce, int, const void*, void*, size_t, int, int, int, ncclComm*, CUstream_st*)   \
  F(ncclReduceScatter, int, const void*, void*, size_t, int, int, ncclComm*, CUstream_st*) \
  F(ncclSend, int, const void*, size_t, int, int, ncclComm*, CUstream_st*)

struct Functions {
#define SHOAL_MEMBER(name, Result, ...) Result (*name)(__VA_ARGS__);
  SHOAL_NCCL_FUNCTIONS(SHOAL_MEMBER)
#undef SHOAL_MEMBER
};

// Unavailable if NCCL 2.14 or later is not installed.
absl::StatusOr<Functions> Load();

}  // namespace shoal::nccl

#endif  // SHOAL_COLLECTIVES_NCCL_LIBRARY_H_
