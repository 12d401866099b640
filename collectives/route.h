#ifndef SHOAL_COLLECTIVES_ROUTE_H_
#define SHOAL_COLLECTIVES_ROUTE_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace shoal {

// The way that a call's data went.
enum class Route : uint8_t {
  kStaged,        // Copied through the group's shared memory.
  kInPlace,       // Read straight from the peers' shared buffers.
  kHierarchical,  // Through shared memory within each machine, and Gloo between them.
  kGloo,          // Through Gloo alone.
  kNccl,
  kCudaIpc,  // By Shoal's kernels, through the peers' device memory.
};

inline constexpr std::array kRouteNames = {"staged", "in_place", "hierarchical",
                                           "gloo",   "nccl",     "cuda_ipc"};

constexpr const char* NameOf(Route route) { return kRouteNames[static_cast<size_t>(route)]; }

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_ROUTE_H_
