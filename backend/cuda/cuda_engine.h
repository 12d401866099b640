#ifndef SHOAL_BACKEND_CUDA_CUDA_ENGINE_H_
#define SHOAL_BACKEND_CUDA_CUDA_ENGINE_H_

#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "backend/cuda/routes.h"
#include "backend/cuda/watchdog.h"
#include "backend/process_group.h"
#include "backend/traffic.h"
#include "collectives/call.h"
#include "collectives/message.h"
#include "collectives/nccl/calls.h"

namespace shoal {

// Implements CudaGroup, which gives the contracts, and serves torch's IPC route. It orders calls
// with the caller's stream, and picks each one's route. A group on the host carries the agreement,
// the failure and what is staged. Never touched by a forked child.
class CudaEngine {
 public:
  static absl::StatusOr<std::unique_ptr<CudaEngine>> Create(Store& store, int rank, int size,
                                                            int gpu, const GroupOptions& options,
                                                            GpuRoutes::Wanted wanted);
  ~CudaEngine();

  absl::StatusOr<Event> Start(const Collective& collective);
  absl::Status Run(const Collective& collective);
  absl::StatusOr<Event> Exchange(absl::Span<const Message> sends,
                                 absl::Span<const Message> receives);
  absl::Status Synchronize();

  ProcessGroup& host() const { return *host_; }
  const Stream& stream() const { return routes_.stream; }
  bool has_ipc() const { return routes_.ipc != nullptr; }
  const TrafficCounter& traffic() const { return traffic_; }
  absl::Status failure() const { return watchdog_->Check(); }

 private:
  CudaEngine(std::unique_ptr<ProcessGroup> host, GpuRoutes routes);

  // These need the lock.
  absl::StatusOr<Route> Queue(const Call& call, nccl::Fit fit);
  absl::Status FollowCaller(Duration timeout);
  absl::Status Check(absl::Span<const int> peers, Clock::time_point since, Duration timeout);

  absl::Status Fail(absl::string_view name, const absl::Status& cause);

  const std::unique_ptr<ProcessGroup> host_;
  GpuRoutes routes_;
  const std::shared_ptr<Watchdog> watchdog_;
  std::vector<int> everyone_;
  std::mutex mutex_;
  TrafficCounter traffic_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_CUDA_ENGINE_H_
