// What the host and the kernel share.

#ifndef SHOAL_COLLECTIVES_CUDA_IPC_LAYOUT_H_
#define SHOAL_COLLECTIVES_CUDA_IPC_LAYOUT_H_

#include <cstddef>
#include <cstdint>

namespace shoal::cuda_ipc {

inline constexpr int kMaxRanks = 8;
inline constexpr int kThreadsPerBlock = 512;

// Few enough that all are resident at once on any GPU that can run the kernel.
inline constexpr int kMaxBlocks = 16;

// The most that a rank may put into one call. Beyond it, latency no longer matters.
inline constexpr size_t kSlotBytes = size_t{1} << 20;

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's methods do not exist on the device.

// The unit of every access to a peer.
struct alignas(16) Pack {
  uint32_t words[4];
};

// One rank's device memory, which starts as zeros. Peers write `arrived`, and read `slots`.
struct RankMemory {
  alignas(128) uint64_t arrived[kMaxBlocks][2 * kMaxRanks];  // A cache line for each block.
  alignas(128) uint64_t failed;
  alignas(128) Pack slots[2][kSlotBytes / sizeof(Pack)];
};

// Pinned host memory, which starts as zeros.
struct Report {
  uint64_t abort;            // Set by the host.
  uint64_t late[kMaxRanks];  // Set by a kernel that has given up on that rank.
};

enum class Algorithm : uint8_t { kOneStep, kTwoStep, kGather };
enum class Format : uint8_t { kFloat32, kFloat16, kBFloat16 };

struct Arguments {
  RankMemory* ranks[kMaxRanks];
  Report* report;
  const unsigned char* input;
  unsigned char* outputs[kMaxRanks];  // A reduction has only the first.
  uint64_t bytes;                     // Of the input.
  uint64_t call;                      // Counts from 1.
  uint64_t timeout_ns;
  int rank;
  int size;
  Algorithm algorithm;
  Format format;
  bool average;
};

// NOLINTEND(modernize-avoid-c-arrays)

inline constexpr const char* kKernelName = "shoal_cuda_ipc";

}  // namespace shoal::cuda_ipc

#endif  // SHOAL_COLLECTIVES_CUDA_IPC_LAYOUT_H_
