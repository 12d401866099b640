#ifndef SHOAL_BACKEND_TORCH_NCCL_WATCH_H_
#define SHOAL_BACKEND_TORCH_NCCL_WATCH_H_

#include <c10/core/Stream.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "backend/cuda/call_signer.h"
#include "backend/cuda/call_watcher.h"
#include "backend/process_group.h"
#include "backend/torch/abort_hooks.h"
#include "backend/torch/gpu_call.h"
#include "backend/torch/nccl_backends.h"
#include "backend/torch/torch_work.h"

namespace shoal::torch_adapter {

// Shows a CallWatcher the calls that go to torch's NCCL backend, and acts on what it finds. It
// makes no call of NCCL's, and keeps no Work, as that would keep its tensors. Thread-safe. Failures
// are thrown.
//
// An aborted kernel of NCCL's lets its stream go on with garbage, and can pass garbage to its
// peers. So calls that will never end are not aborted: the process ends, and they with it. A
// program that tells torch's watchdog not to end it is spared here too, and NCCL is aborted.
class NcclWatch final : private ForwardedQueue {
 public:
  // All three must outlive this.
  NcclWatch(ProcessGroup& group, NcclBackends& nccl, AbortHooks& hooks)
      : group_(group), nccl_(nccl), hooks_(hooks) {}
  ~NcclWatch() { Close(/*finished=*/false); }

  // Runs `forward`, which connects NCCL if need be and gives it the call, and counts the call. If
  // there is a `host_wait`, that runs first, as in CallWatcher::Issue::WaitOnHost.
  using HostWait = std::optional<absl::FunctionRef<void()>>;
  WorkPtr Forward(const GpuCall& call, bool coalescing, absl::FunctionRef<WorkPtr()> forward,
                  HostWait host_wait);

  // Runs `end`, which launches the calls that were coalesced.
  std::vector<WorkPtr> EndCoalescing(absl::FunctionRef<std::vector<WorkPtr>()> end);

  // For a call on the IPC kernel in a group that has NCCL, to which a peer may have given it.
  WorkPtr RunOnIpc(const GpuCall& call, absl::FunctionRef<WorkPtr()> run);

  // For a program that has shown that it recovers by itself. Call it before any of the above.
  void SpareProcess() { ends_process_ = false; }

  // As for CallWatcher.
  void AwaitOutcome();
  void Close(bool finished);

 private:
  using Signatures = absl::InlinedVector<Signature, 1>;

  // The last collective, or the last message with one peer. NCCL runs it after the earlier ones.
  struct LastCall {
    std::optional<c10::Stream> stream;  // The caller's.
    // Torch's watchdog completes these. A call that gave no Work has none, and runs on `stream`.
    absl::InlinedVector<FuturePtr, 1> outcomes;
  };

  class Progression;

  CallWatcher& Watcher(c10::Device device);
  Signatures Sign(const GpuCall& call) const;
  void Note(absl::Span<const Signature> calls, absl::Span<const WorkPtr> works, c10::Stream stream);
  std::shared_ptr<const std::atomic<bool>> WaitForPendingWorks();

  Probe ProbeCalls(std::optional<int> peer, bool replays) override;
  void GiveUp(const absl::Status& cause) override;

  ProcessGroup& group_;
  NcclBackends& nccl_;
  AbortHooks& hooks_;

  std::once_flag starting_;
  std::atomic<bool> started_{false};  // The next five are then set.
  std::optional<CallSigner> signer_;
  std::shared_ptr<CallWatcher> watcher_;
  std::optional<c10::Device> first_device_;
  bool blocking_wait_ = false;
  bool ends_process_ = true;

  std::mutex mutex_;
  LastCall last_collective_;
  std::map<int, LastCall> last_messages_;
  bool message_was_last_ = false;
  Signatures coalesced_;
  std::optional<c10::Device> coalescing_device_;

  std::shared_ptr<std::atomic<bool>> drained_;  // Of the last WaitForPendingWorks.
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_NCCL_WATCH_H_
