#ifndef SHOAL_BACKEND_CUDA_ROUTES_H_
#define SHOAL_BACKEND_CUDA_ROUTES_H_

#include <memory>

#include "absl/status/statusor.h"
#include "backend/process_group.h"
#include "collectives/cuda_ipc/launcher.h"
#include "collectives/nccl/connection.h"
#include "stream/stream.h"

namespace shoal {

// The ways in which a group's GPUs reach each other. Each exists on all ranks or on none. What
// neither can do is staged through the host.
struct GpuRoutes {
  // The same on all ranks.
  struct Wanted {
    bool nccl;
    bool ipc;
  };

  // For a `host` group that has just joined through `store`.
  static absl::StatusOr<GpuRoutes> Connect(Store& store, ProcessGroup& host, int gpu,
                                           Wanted wanted);

  Stream stream;  // Both use this one, so their kernels are never in flight together.
  std::unique_ptr<nccl::Connection> nccl;
  std::unique_ptr<cuda_ipc::Launcher> ipc;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_ROUTES_H_
