#ifndef SHOAL_BACKEND_CUDA_CUDA_ENGINE_H_
#define SHOAL_BACKEND_CUDA_CUDA_ENGINE_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "backend/cuda/directory.h"
#include "backend/cuda/route_choice.h"
#include "backend/cuda/watchdog.h"
#include "backend/process_group.h"
#include "collectives/cuda_ipc/ipc_communicator.h"
#include "collectives/device_communicator.h"
#include "collectives/message.h"
#include "rendezvous/store.h"

namespace shoal {

// A group's side on the GPU, for CudaGroup and for torch. It orders each call with the caller's
// stream, and queues it on the DeviceCommunicator that ChooseRoute names. The call is numbered,
// agreed on, counted and failed as one of the group on the host. NCCL and the IPC kernel use
// one stream, so their work is never in flight together. Thread-safe. Never touched by a forked
// child.
class CudaEngine {
 public:
  // `host` must outlive this, and GpuDirectory says for how long `store` must. `wanted` is what may
  // be used where the GPUs allow it. Making this touches neither CUDA nor the store.
  CudaEngine(ProcessGroup& host, Store& store, GpuLinks wanted);
  CudaEngine(const CudaEngine&) = delete;
  CudaEngine& operator=(const CudaEngine&) = delete;

  // Gives queued work two seconds, and aborts the rest.
  ~CudaEngine();

  GpuDirectory& directory() { return directory_; }

  // Makes the stream, and prepares the IPC kernel if that is wanted. It needs no peer, and only the
  // first call does anything. Staging does not need it. An error has failed the group.
  absl::Status Open(int gpu);

  // Connects all that is wanted now, with an NCCL communicator of the engine's own. All ranks must
  // call it, and the store is not used afterwards.
  absl::Status ConnectAll(int gpu);

  // The same for the IPC kernel alone, after Open, unless that has been tried. Otherwise the first
  // call that suits the kernel connects it.
  absl::Status ConnectIpc();

  // False once it is known that the group does without the kernel.
  bool may_have_ipc() const { return ipc_state_.load() != IpcState::kAbsent; }

  // Within a batch of the host's group: queues `collective` after the work that `caller` has.
  // Synchronizing with the event also reports the group's failure.
  absl::StatusOr<Event> Start(ProcessGroup::Runner run, Collective collective,
                              const Stream& caller);

  absl::StatusOr<Event> Exchange(absl::Span<const Message> sends,
                                 absl::Span<const Message> receives, const Stream& caller);

  // Waits for all queued work, and returns the group's failure.
  absl::Status Synchronize();

  const Stream& stream() const { return stream_; }

  // The group's failure, with any that queued work has just met.
  absl::Status failure() const { return watchdog_->Check(); }

 private:
  enum class IpcState : uint8_t { kAbsent, kUntried, kConnected };

  class OneCall;

  // These need the host's turn.
  absl::Status ConnectIpc(Communicator& host);
  absl::StatusOr<Route> Queue(const Call& call, Communicator& host, const Stream& caller,
                              Event& end);

  // Has `queue` put its work on the route's communicator, after all earlier work of the group's
  // and of `caller`. The event is that of its end. Needs the lock.
  absl::StatusOr<Event> QueueOn(Route route, const Stream& caller,
                                absl::FunctionRef<absl::Status(DeviceCommunicator&)> queue);
  absl::Status Fail(const absl::Status& cause);

  ProcessGroup& host_;
  const bool host_peers_;
  GpuDirectory directory_;
  const std::shared_ptr<Watchdog> watchdog_;
  std::vector<int> everyone_;

  std::once_flag opening_;
  absl::Status opened_;
  Stream stream_;
  std::unique_ptr<DeviceCommunicator> nccl_;
  std::unique_ptr<cuda_ipc::IpcCommunicator> ipc_;
  std::atomic<IpcState> ipc_state_;

  std::mutex mutex_;  // Keeps one call's work together on the stream.
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_CUDA_ENGINE_H_
