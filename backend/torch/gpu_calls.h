#ifndef SHOAL_BACKEND_TORCH_GPU_CALLS_H_
#define SHOAL_BACKEND_TORCH_GPU_CALLS_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/process_group.h"
#include "backend/torch/abort_hooks.h"
#include "backend/torch/nccl_backends.h"
#include "backend/torch/nccl_watch.h"
#include "backend/torch/own_routes.h"
#include "backend/torch/torch_nccl.h"
#include "backend/torch/torch_work.h"
#include "stream/event.h"

namespace shoal::torch_adapter {

// Gives a backend's calls on CUDA tensors to torch's own NCCL backend, unchanged, where the ranks
// have a GPU each and OwnRoutes does not take them. It touches neither CUDA nor the store in a
// process that does not use CUDA. Thread-safe. Call it without the GIL. Failures are thrown.
class GpuCalls final : private OwnRoutes::Forwarded {
 public:
  using Batch = OwnRoutes::Batch;
  using Call = GpuCall;
  using NcclCall = absl::FunctionRef<WorkPtr(c10d::Backend&)>;

  // `owner` and `group` must outlive this. `torch` is null if there is no NCCL.
  GpuCalls(c10d::Backend& owner, ProcessGroup& group, const c10::intrusive_ptr<c10d::Store>& store,
           std::shared_ptr<TorchNccl> torch, std::shared_ptr<AbortHooks> hooks, bool as_gloo);
  ~GpuCalls();

  NcclWatch& watch() { return watch_; }
  OwnRoutes& own() { return own_; }
  NcclBackends& nccl() { return nccl_; }

  // Says that torch gives this backend its group's CUDA tensors.
  void ServeCuda();

  // For all ranks together. Does nothing if some share a GPU. `split_from` may be null.
  void ConnectEagerly(c10::Device device, BackendPtr split_from);

  // Takes the result of a split or a shrink of `parent`'s NCCL backend.
  void Adopt(BackendPtr backend, GpuCalls& parent);

  // The group's NCCL backend, for what only that can do. If it can't be made without connecting,
  // this waits for all ranks. Null if the process does not use CUDA, or ranks share a GPU.
  BackendPtr NcclOnDemand();

  // These give nothing if the call is to be staged through the host. `batch` makes a collective on
  // the tensors where they are.
  std::optional<WorkPtr> Issue(const Call& call, NcclCall forward, Batch batch);
  std::optional<WorkPtr> Post(const Call& call, int tag);

  // Has `on_host` issue the host's barrier, to begin after the event. Gives NCCL's barrier, which
  // comes after that, or null, which is the same on all ranks.
  WorkPtr Barrier(const c10d::BarrierOptions& options,
                  absl::FunctionRef<void(const Event&)> on_host);

  // The Works are those of the calls that went to NCCL in between, and may be null.
  void StartCoalescing();
  std::vector<WorkPtr> EndCoalescing();

  // NCCL runs no call while it estimates their time, so peers need not make them.
  void SetEstimating(bool estimating) { estimating_ = estimating; }

  void SetTimeout(std::chrono::milliseconds timeout);
  c10d::ErrorType GetError();
  void Abort();
  void Shutdown();

 private:
  // Memory for which torch's allocator can't record a stream, since Shoal or another process owns
  // it, and any that NCCL lets go of when the IPC route makes another stream wait.
  using Holds = std::vector<std::shared_ptr<const void>>;

  // Calls that NCCL may still be running.
  struct InFlight {
    WorkPtr work;
    Event end;  // In place of a Work, for a call on the caller's stream.
    Holds holds;
    bool lone_message;
  };

  struct Message {
    Call call;  // Without its tensor.
    at::Tensor tensor;
    int tag;
  };

  // The calls between StartCoalescing and EndCoalescing.
  struct Window {
    BackendPtr nccl;  // The group's, once it is coalescing too.
    std::optional<c10::Device> device;
    Holds holds;
    std::map<int, std::vector<Message>> for_pairs;  // By peer.
  };

  // What must happen on the GPU around a barrier on the host.
  struct BarrierPlan {
    Event earlier;                       // The host's barrier begins when this has ended.
    std::optional<c10::Device> offered;  // For NCCL, should every rank have offered one.
    uint64_t number = 0;
  };

  enum class Path : uint8_t { kStaged, kGroup, kPair };

  Path PathOfMessage(const Call& call, bool coalescing);
  bool HadCollective();
  WorkPtr Watched(const Call& call, bool coalescing, absl::FunctionRef<WorkPtr()> forward,
                  NcclWatch::HostWait host_wait = {});
  BarrierPlan PlanBarrier(const c10d::BarrierOptions& options);
  void ConnectIfAllOffered(const BarrierPlan& plan);
  WorkPtr BarrierOnNccl(c10::Device device, c10d::BarrierOptions options,
                        NcclWatch::HostWait host_wait = {});
  std::vector<WorkPtr> CloseWindow();
  WorkPtr PostToPair(c10d::Backend& pair, const Message& message, Holds& holds);
  WorkPtr ForwardToGroup(const Call& call, const BackendPtr& nccl, NcclCall forward);
  WorkPtr Forward(const Call& call, c10d::Backend& nccl, NcclCall forward, Holds& holds);
  void Track(WorkPtr work, c10::Device device, Holds holds, bool lone_message = false);
  bool NoteCall(c10::Device device);

  void Follow(c10::Device device) override;

  template <typename T>
  T Read(const T& member) {
    const std::lock_guard lock(mutex_);
    return member;
  }

  ProcessGroup& group_;
  const std::shared_ptr<TorchNccl> torch_;
  const std::shared_ptr<AbortHooks> hooks_;
  std::atomic<bool> serves_cuda_{false};
  std::atomic<bool> estimating_{false};
  std::atomic<uint64_t> barriers_{0};
  std::atomic<bool> has_offered_{false};

  // Never held during a wait or while the GIL is taken.
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Store> store_;  // Null once shut down.
  NcclBackends nccl_;                      // Before all that holds one of their Works.
  std::optional<c10::Device> last_device_;
  std::vector<InFlight> in_flight_;
  std::optional<Window> window_;
  OwnRoutes own_;
  NcclWatch watch_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_GPU_CALLS_H_
