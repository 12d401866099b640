#ifndef SHOAL_BACKEND_TORCH_OWN_ROUTES_H_
#define SHOAL_BACKEND_TORCH_OWN_ROUTES_H_

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/process_group.h"
#include "backend/torch/gpu_call.h"
#include "backend/torch/torch_work.h"
#include "stream/event.h"

namespace shoal {
class CudaEngine;
class GpuDirectory;
}  // namespace shoal

namespace shoal::torch_adapter {

// Whether torch's current stream on `device` is being captured into a graph.
bool Capturing(c10::Device device);

// What Shoal itself does about a backend's calls on CUDA tensors: it finds out which ranks share a
// GPU, runs the IPC kernel, and sees each call that goes to NCCL. It touches neither CUDA nor the
// store before the first such call. Thread-safe. Failures are thrown.
class OwnRoutes {
 public:
  using Batch = absl::FunctionRef<absl::Status(ProcessGroup::Runner)>;

  // The calls of this group that torch's NCCL backend has been given.
  class Forwarded {
   public:
    // Makes the current stream wait for the collectives and batches that have not ended.
    virtual void Follow(c10::Device device) = 0;
    // Aborts NCCL. Any thread may call this, and more than once.
    virtual void AbortNccl() = 0;

   protected:
    ~Forwarded() = default;
  };

  // `group` and `forwarded` must outlive this. No other user of `store` has its prefix.
  OwnRoutes(ProcessGroup& group, std::vector<int> global_ranks,
            c10::intrusive_ptr<c10d::Store> store, bool has_nccl, Forwarded& forwarded);
  ~OwnRoutes();

  void ThrowIfFailed(Operation operation);

  // Whether NCCL can join all ranks, or this one and `peer`. These wait until those ranks have
  // said which GPU they use, and this rank says that it uses `device`.
  bool AllApart(c10::Device device);
  bool Apart(c10::Device device, int peer);

  // Runs the call by `batch` if it suits the IPC kernel. If not, what the current stream gets next
  // follows the kernel's earlier calls.
  std::optional<WorkPtr> TryRun(const GpuCall& call, std::optional<Batch> batch, bool coalescing);
  void FollowIpc(c10::Device device);
  bool ipc_wanted() const { return ipc_wanted_; }

  // Comes just before each call that goes to NCCL.
  void Publish(const GpuCall& call);

  void SetTimeout(std::chrono::milliseconds timeout);
  bool failed();
  void Abort();
  void Shutdown();
  std::vector<Traffic> traffic() const { return traffic_.Read(); }

 private:
  std::shared_ptr<GpuDirectory> Directory(c10::Device device);
  std::shared_ptr<CudaEngine> IpcFor(const GpuCall& call);
  WorkPtr RunOnIpc(CudaEngine& ipc, const GpuCall& call, Batch batch);

  template <typename T>
  T Read(const T& member) {
    const std::lock_guard lock(mutex_);
    return member;
  }

  ProcessGroup& group_;
  const std::vector<int> global_ranks_;
  const bool has_nccl_;
  Forwarded& forwarded_;
  const bool ipc_wanted_;
  std::once_flag ipc_tried_;

  // Never held during a wait or while the GIL is taken.
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> store_;  // Null once shut down.
  std::shared_ptr<GpuDirectory> directory_;
  std::shared_ptr<CudaEngine> ipc_;
  Event last_ipc_;
  TrafficCounter traffic_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_OWN_ROUTES_H_
