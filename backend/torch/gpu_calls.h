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
#include "backend/torch/own_routes.h"
#include "backend/torch/torch_work.h"
#include "stream/event.h"

namespace shoal::torch_adapter {

// Picks the route of a backend's calls on CUDA tensors, and takes two of the three: torch's own
// NCCL backend, and the IPC kernel. It touches neither CUDA nor the store before the first such
// call. Thread-safe. Failures are thrown.
class GpuCalls final : private OwnRoutes::Forwarded {
 public:
  using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

  // Makes the NCCL backend. It may take the GIL.
  using NcclFactory = std::function<BackendPtr(const c10::intrusive_ptr<c10d::Store>&)>;

  using Batch = OwnRoutes::Batch;
  using Call = GpuCall;

  // `group` must outlive this. `make_nccl` is null if torch has no NCCL.
  GpuCalls(ProcessGroup& group, const c10::intrusive_ptr<c10d::Store>& store,
           NcclFactory make_nccl);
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
  OwnRoutes& own() { return own_; }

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

  bool GoesToNccl(const Call& call);
  BackendPtr Nccl(c10::Device device);
  WorkPtr Forward(const Call& call, absl::FunctionRef<WorkPtr(c10d::Backend&)> forward);
  void Track(WorkPtr work, c10::Device device, Holds holds, bool lone_message = false);
  void Follow(c10::Device device) override;
  void AbortNccl() override;

  template <typename T>
  T Read(const T& member) {
    const std::lock_guard lock(mutex_);
    return member;
  }

  ProcessGroup& group_;
  const NcclFactory make_nccl_;
  std::once_flag nccl_made_;

  // Never held during a wait or while the GIL is taken.
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> store_;  // Null once shut down.
  BackendPtr nccl_;
  std::optional<c10::Device> collective_device_;  // Of the last collective that went to NCCL.
  std::vector<InFlight> in_flight_;
  bool coalescing_ = false;
  std::optional<c10::Device> coalescing_device_;  // Set once NCCL is coalescing too.
  Holds coalesced_holds_;
  OwnRoutes own_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_GPU_CALLS_H_
