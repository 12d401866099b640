#ifndef SHOAL_BACKEND_TORCH_OWN_ROUTES_H_
#define SHOAL_BACKEND_TORCH_OWN_ROUTES_H_

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/process_group.h"
#include "backend/torch/gpu_call.h"
#include "backend/torch/operands.h"
#include "backend/torch/torch_work.h"
#include "stream/stream.h"

namespace shoal {
class CudaEngine;
}  // namespace shoal

namespace shoal::torch_adapter {

// Whether `stream`, or torch's current one on `device`, is being captured into a graph.
bool Capturing(const c10::Stream& stream);
bool Capturing(c10::Device device);

// A backend's CudaEngine, in torch's terms: it finds out which ranks share a GPU, and runs calls on
// the IPC kernel or through the host. It touches neither CUDA nor the store before the first call
// on a CUDA tensor. Thread-safe. Failures are thrown.
class OwnRoutes {
 public:
  using Batch = absl::FunctionRef<absl::Status(ProcessGroup::Runner)>;

  // The calls of this group that torch's NCCL backend has been given.
  class Forwarded {
   public:
    // Makes the current stream wait for the collectives and batches that have not ended.
    virtual void Follow(c10::Device device) = 0;

   protected:
    ~Forwarded() = default;
  };

  // `group` and `forwarded` must outlive this. With `as_gloo` every call is staged, and peers may
  // pass CPU tensors.
  OwnRoutes(ProcessGroup& group, c10::intrusive_ptr<c10d::Store> store, bool has_nccl, bool as_gloo,
            Forwarded& forwarded);
  ~OwnRoutes();

  void ThrowIfFailed(Operation operation);

  // Whether NCCL can join all ranks, or this one and `peer`. These wait until those ranks have
  // said which GPU they use, and this rank says that it uses `device`.
  bool AllApart(c10::Device device);
  bool Apart(c10::Device device, int peer);

  // Comes before any call on `device` can wait for a peer there. Choose does it too.
  void Prepare(c10::Device device);

  // The route of a collective, given AllApart's answer. Without ConnectIpc, a call that it gives to
  // the kernel is staged should that not work.
  Route Choose(const GpuCall& call, bool apart, bool coalescing);

  // For all ranks together. False if the group does without the kernel.
  bool ConnectIpc();
  WorkPtr RunOnIpc(const GpuCall& call, Batch batch);

  // What the current stream gets next, or what `forward` gives NCCL, follows the kernel's calls.
  void FollowIpc(c10::Device device);
  WorkPtr AfterIpc(const GpuCall& call, bool coalescing, absl::FunctionRef<WorkPtr()> forward);
  bool ipc_wanted() const { return ipc_wanted_; }

  // For a call that goes through the host. The result runs a batch when the group's turn comes, on
  // any thread, after the work that the current stream has now. The outputs are then complete.
  std::function<absl::Status(ProcessGroup::Runner, Batch)> Stage(const GpuCall& call);

  // For a message that does. Waits for the current stream, and puts a copy in pinned memory.
  void Stage(const GpuCall& call, DenseTensor& message, Access access);

  bool failed();
  void Shutdown();

 private:
  // The tensors of an asynchronous call on the kernel, until it has ended.
  struct Held {
    Event end;
    std::vector<c10::Storage> storages;
  };

  template <typename T>
  T Read(const T& member) {
    const std::lock_guard lock(mutex_);
    return member;
  }

  ProcessGroup& group_;
  Forwarded& forwarded_;
  const bool as_gloo_;
  const bool ipc_wanted_;
  std::unique_ptr<Store> store_;              // Null once shut down.
  const std::shared_ptr<CudaEngine> engine_;  // Shared with the staged calls that are queued.

  // Never held during a wait or while the GIL is taken.
  std::mutex mutex_;
  Event last_ipc_;
  std::vector<Held> held_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_OWN_ROUTES_H_
