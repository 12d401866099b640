#ifndef SHOAL_BACKEND_CUDA_ROUTE_CHOICE_H_
#define SHOAL_BACKEND_CUDA_ROUTE_CHOICE_H_

#include <cstddef>

#include "collectives/cuda_ipc/ipc_communicator.h"
#include "collectives/dtype.h"
#include "collectives/operation.h"
#include "collectives/reduction.h"
#include "collectives/route.h"

namespace shoal {

// What joins the GPUs of the ranks that take part in a call. Host memory always does.
struct GpuLinks {
  bool nccl = false;
  bool ipc = false;
  bool host_peers = false;  // Some ranks may pass host memory, as on Gloo. It excludes the others.
};

// All that a route depends on. It must be the same on every rank that makes the same call.
struct GpuCallFacts {
  Operation operation;
  DType dtype = DType::kBytes;
  ReduceOp op = ReduceOp::kSum;
  size_t part_bytes = 0;    // What each rank puts in, or 0 if that differs between ranks.
  bool nccl_lacks = false;  // NCCL does not have the reduction.
  bool tangled = false;     // Inputs and outputs overlap outside a rank's own part.
  bool deferred = false;    // The call is coalesced with others, or captured in a graph.
};

// kCudaIpc, kNccl or kStaged.
inline Route ChooseRoute(GpuLinks links, const GpuCallFacts& call) {
  if (call.tangled) return Route::kStaged;
  // The kernel is given each call's number, which a graph would replay.
  if (links.ipc && !call.deferred &&
      cuda_ipc::Suits(call.operation, call.dtype, call.op, call.part_bytes)) {
    return Route::kCudaIpc;
  }
  return links.nccl && !call.nccl_lacks ? Route::kNccl : Route::kStaged;
}

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_ROUTE_CHOICE_H_
