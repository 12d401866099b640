#ifndef SHOAL_BACKEND_TORCH_TORCH_BACKEND_H_
#define SHOAL_BACKEND_TORCH_TORCH_BACKEND_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <unordered_map>
#include <vector>

#include "backend/process_group.h"
#include "backend/torch/abort_hooks.h"
#include "backend/torch/flight_log.h"
#include "backend/torch/gpu_calls.h"
#include "backend/torch/torch_nccl.h"
#include "backend/torch/torch_versions.h"
#include "backend/torch/torch_work.h"
#include "base/token.h"

namespace shoal::torch_adapter {

// A ProcessGroup as torch sees it. Thread-safe. A blocking call runs on its caller's thread, and
// returns no Work unless torch needs one.
class TorchBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;

  // A type of its own, which Python can copy as `split_group` does.
  struct OwnOptions : Options {
    using Options::Options;
#if SHOAL_TORCH_FROM(14)
    c10::intrusive_ptr<Options> clone() const override {
      return c10::make_intrusive<OwnOptions>(*this);
    }
#endif

    // Where Gloo's options have these: see `options_`.
    std::vector<std::shared_ptr<void>> devices;
    int threads = 2;
  };

  struct Setup {
    c10::intrusive_ptr<c10d::Store> store;
    int rank;
    int size;
    c10::intrusive_ptr<Options> options;  // With the timeout and the global ranks.
    std::shared_ptr<TorchNccl> nccl;      // Null if CUDA tensors must go through the host.
    bool as_gloo;                         // Whether to stand in for Gloo.
    bool one_machine_only = false;        // Whether to fail if the ranks are on several.
    bool reconfigurable = false;          // Whether to join no group before `reconfigure`.
  };

  // Returns when all ranks have joined. Call it without the GIL.
  static c10::intrusive_ptr<TorchBackend> Create(Setup setup);

  // Whether `backend` is Shoal's, or is the wrapper that TORCH_DISTRIBUTED_DEBUG puts around one.
  static bool IsOrWraps(c10d::Backend& backend);

  TorchBackend(std::shared_ptr<ProcessGroup> group, Setup setup);
  ~TorchBackend() override;

  void SetDescription(const std::string& text) { group_->SetDescription(description_ = text); }
  bool reconfigurable() const { return reconfigurable_; }
  bool as_gloo() const { return as_gloo_; }
  std::vector<Traffic> traffic() const { return group_->traffic(); }

  // The seconds that this rank has waited for each other one, by its global rank.
  std::map<int, double> WaitedFor() const;

  // NOLINTNEXTLINE(readability-const-return-type): torch's signature.
  const std::string getBackendName() const override { return as_gloo_ ? "gloo" : "shoal"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return issued_.load(std::memory_order_relaxed); }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override;

  c10::intrusive_ptr<Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                    const c10::intrusive_ptr<Options>& options, const int& rank,
                                    const int& size) override;

  // Torch's NCCL backend for this group. The first is null until it has been made, and the second
  // until it has been connected. See GpuCalls for the third, and for ServeCuda.
  BackendPtr nccl() const;
  BackendPtr ConnectedNccl() const;
  BackendPtr NcclOnDemand();
  void ServeCuda() {
    serves_cuda_ = true;
    gpu_->ServeCuda();
  }
  void SetEstimating(bool estimating) { gpu_->SetEstimating(estimating); }
  // The NCCL backend from which the next eager connection splits, as the other ranks expect.
  void SetSplitSource(BackendPtr parent) { split_from_ = std::move(parent); }

  // These are in torch_features.cc.
  void eagerConnectSingleDevice(at::Device device) override;
  void setGroupUid(const std::string& name) override;

  // These are in torch_membership.cc. `ranks` are ranks within the group.
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<Backend> shrink(const std::vector<int64_t>& ranks, int flags,
                                     const c10::intrusive_ptr<Options>& options) override;
  c10::intrusive_ptr<c10d::Store> store();

  // For the default group, before it shrinks: if one of `others` has failed for the `excluded`
  // ranks, or `flags` say to abort, all of them fail alike. That ends every wait for this rank.
  void ShareFailure(const std::vector<TorchBackend*>& others, const std::vector<int>& excluded,
                    int flags);

  // For a group that torch destroys after a shrink, which must not wait for the `excluded` global
  // ranks. It does nothing if none of them is a member.
  void FailPendingWork(const std::vector<int>& excluded);

#if SHOAL_TORCH_FROM(14)
  // As with torch's own backends, no other thread may use this one during `reconfigure`.
  bool supportsReconfigure() const override { return !shrunk_; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  WorkPtr reconfigure(const c10d::ReconfigureOptions& options) override;
#endif

  // DDP's and FSDP2's buffers, when they are asked to take them from the backend.
  bool supportsTensorAlloc(c10::DeviceIndex index) override;
  at::Tensor allocateTensor(int64_t size, at::TensorOptions options) override;
  std::shared_ptr<c10::Allocator> getMemAllocator() override;
  void enableCollectivesTiming() override;
  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override;
  void waitForPendingWorks() override;
  bool supportsTimeEstimation() const override;
#if SHOAL_TORCH_FROM(13)
  void suspend() override;
  void resume() override;
  std::unordered_map<std::string, uint64_t> getMemoryStats() override;
#endif
#if SHOAL_TORCH_FROM(14)
  void addEphemeralTimeout(const std::chrono::milliseconds& timeout) override;
  bool supportsWindow() const override;
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor>& tensor) override;
  void registerAbortHook(int64_t id, c10d::AbortHook hook) override {
    abort_hooks_->Add(id, std::move(hook));
  }
  void unregisterAbortHook(int64_t id) override { abort_hooks_->Remove(id); }
#endif
#if SHOAL_TORCH_FROM(15)
  bool supportsAbortHooks() const override { return true; }
  void startTimeEstimate() override;
  float endTimeEstimate() override;
#endif
#if SHOAL_TORCH_FROM(16)
  bool collectivesTimingEnabled() const override;
#endif

  // Calls start as they are made, unless NCCL has them. The Work at the end stands for all.
  bool supportsCoalescing() const override;
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  // These are in torch_calls.cc.
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
#if SHOAL_TORCH_FROM(14)
  // From 2.14 the single-tensor collectives have new names, which forward to the old ones that are
  // overridden here. Only this one is new.
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override;
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;

 private:
  static std::shared_ptr<ProcessGroup> Join(const Setup& setup);

  // A group of this rank alone, whose calls fail and say that it awaits `reconfigure`.
  static std::shared_ptr<ProcessGroup> Placeholder(const Setup& setup);

  // Makes the members that depend on `group_`.
  void Attach(const c10::intrusive_ptr<c10d::Store>& store);

  // Leaves the group, and keeps the store.
  void Leave();

  // Runs `body(operands, inputs, outputs)` as a batch: now, or later if `options` say so. `body`
  // must own all else that it uses, and no tensor. `forward(backend)` makes the call of NCCL
  // instead.
  template <typename CallOptions, typename Forward, typename Body>
  WorkPtr Issue(Operation operation, c10d::OpType type, const CallOptions& options,
                at::TensorList inputs, at::TensorList outputs, Forward forward, Body body,
                SplitSizes rows = {});

  // A batch that is not a plain blocking call on the CPU.
  using Batch = std::function<absl::Status(ProcessGroup::Runner, at::TensorList inputs,
                                           at::TensorList outputs, c10::Device)>;
  WorkPtr IssueSlowly(const GpuCalls::Call& call, bool asynchronous,
                      absl::FunctionRef<WorkPtr(c10d::Backend&)> forward, Batch batch);

  // A factor that is a CUDA tensor is read only if the call may stay with Shoal.
  Reduction ReductionOf(const c10d::ReduceOp& op, at::TensorList outputs) const;

  Tensors ResultOf(c10d::OpType type, at::TensorList outputs) const;

  WorkPtr Post(c10d::OpType type, Tensors& tensors, int peer, int tag);

  // Torch's sequence number counts calls as they are issued, messages too. Returns it.
  uint64_t CountCall();
  void AwaitCallbacksOfCollectives();
  void AwaitCurrentStream(Operation operation);

  // Adds `work` to the coalesced calls, if any are being collected.
  WorkPtr Track(WorkPtr work);

  // These two must come first. For any group that has Gloo's type, DDP's logger casts the backend
  // to ProcessGroupGloo, unchecked, and reads `options_->threads`. So `options_` lies where Gloo's
  // does, and is Gloo's options or OwnOptions. test_compatibility.py checks what the logger reads.
  std::shared_ptr<ProcessGroup> group_;
  const c10::intrusive_ptr<Options> options_;

  const std::shared_ptr<TorchNccl> nccl_;
  const bool as_gloo_;
  std::shared_ptr<const WorkOrigin> origin_;
  const std::shared_ptr<AbortHooks> abort_hooks_ = std::make_shared<AbortHooks>();
  std::unique_ptr<GpuCalls> gpu_;
  BackendPtr split_from_;
  std::atomic<uint64_t> issued_{0};
  FlightLog flight_log_;
  const ProcessStamp stamp_;
  std::mutex coalescing_mutex_;
  std::optional<std::vector<WorkPtr>> coalesced_;

  // Before 2.15, torch asks for one split once for each of the group's devices, with one store.
  c10::weak_intrusive_ptr<c10d::Store> last_split_store_{c10::intrusive_ptr<c10d::Store>()};
  c10::weak_intrusive_ptr<Backend> last_split_{BackendPtr()};

  std::string description_;
  std::mutex store_mutex_;
  c10::intrusive_ptr<c10d::Store> store_;  // Null once shut down.
  const bool reconfigurable_;
  bool serves_cuda_ = false;
  bool shrunk_ = false;                     // Whether `shrink` made it.
  const Token identity_ = Token::Random();  // In its reconfigure handle.
  std::set<int64_t> used_uuids_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_TORCH_BACKEND_H_
