#ifndef SHOAL_BACKEND_TORCH_GPU_CALLS_H_
#define SHOAL_BACKEND_TORCH_GPU_CALLS_H_

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/process_group.h"
#include "backend/torch/torch_work.h"
#include "stream/event.h"

namespace shoal {
class CudaEngine;
class GpuDirectory;
}  // namespace shoal

namespace shoal::torch_adapter {

// Picks the route of a backend's calls on CUDA tensors, and takes two of the three: torch's own
// NCCL backend, and the IPC kernel. It touches neither CUDA nor the store before the first such
// call. Thread-safe. Failures are thrown.
class GpuCalls {
 public:
  using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

  // Makes the NCCL backend. It may take the GIL.
  using NcclFactory = std::function<BackendPtr(const c10::intrusive_ptr<c10d::Store>&)>;

  using Batch = absl::FunctionRef<absl::Status(ProcessGroup::Runner)>;

  struct Call {
    c10d::OpType type;
    Operation operation;
    c10::Device device;
    at::TensorList inputs;
    at::TensorList outputs;
    ReduceOp op = ReduceOp::kSum;
    std::optional<int> peer;  // For a message.
  };

  // `group` must outlive this. `make_nccl` is null if torch has no NCCL.
  GpuCalls(ProcessGroup& group, std::vector<int> global_ranks,
           const c10::intrusive_ptr<c10d::Store>& store, NcclFactory make_nccl);
  ~GpuCalls();

  // Makes the call by `forward` to NCCL, or by `batch` on the tensors where they are. Gives nothing
  // if it is to be staged through the host instead. A message has no `batch`.
  std::optional<WorkPtr> Issue(const Call& call, absl::FunctionRef<WorkPtr(c10d::Backend&)> forward,
                               std::optional<Batch> batch);

  // Null unless a collective has gone to NCCL, which is the same on all ranks.
  WorkPtr Barrier(c10d::BarrierOptions options);

  // The Work is null unless calls went to NCCL in between.
  void StartCoalescing();
  WorkPtr EndCoalescing();

  void SetTimeout(std::chrono::milliseconds timeout);
  c10d::ErrorType GetError();
  void Abort();
  void Shutdown();
  std::vector<Traffic> traffic() const { return traffic_.Read(); }

 private:
  // Memory that torch's NCCL backend does not keep for long enough: Shoal's, for which it can't
  // record a stream, and any that it lets go of when the IPC route makes another stream wait.
  using Holds = std::vector<std::shared_ptr<const void>>;

  // Calls that NCCL may still be running.
  struct InFlight {
    WorkPtr work;
    Event end;  // In place of a Work, for a call on the caller's stream.
    Holds holds;
    bool lone_message;
  };

  std::shared_ptr<GpuDirectory> Directory(c10::Device device);
  bool GoesToNccl(const Call& call);
  BackendPtr Nccl(c10::Device device);
  WorkPtr Forward(const Call& call, absl::FunctionRef<WorkPtr(c10d::Backend&)> forward);
  void Track(WorkPtr work, c10::Device device, Holds holds, bool lone_message = false);
  void FollowIpc(c10::Device device);
  std::shared_ptr<CudaEngine> IpcFor(const Call& call);
  WorkPtr RunOnIpc(CudaEngine& ipc, const Call& call, Batch batch);

  template <typename T>
  T Read(const T& member) {
    const std::lock_guard lock(mutex_);
    return member;
  }

  ProcessGroup& group_;
  const std::vector<int> global_ranks_;
  const NcclFactory make_nccl_;
  const bool ipc_wanted_;
  std::once_flag nccl_made_;
  std::once_flag ipc_tried_;

  // Never held during a wait or while the GIL is taken.
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> store_;  // Null once shut down.
  std::shared_ptr<GpuDirectory> directory_;
  BackendPtr nccl_;
  std::shared_ptr<CudaEngine> ipc_;
  std::optional<c10::Device> collective_device_;  // Of the last collective that went to NCCL.
  std::vector<InFlight> in_flight_;
  Event last_ipc_;
  bool coalescing_ = false;
  std::optional<c10::Device> coalescing_device_;  // Set once NCCL is coalescing too.
  Holds coalesced_holds_;
  TrafficCounter traffic_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_GPU_CALLS_H_
