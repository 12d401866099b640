#ifndef SHOAL_BACKEND_TORCH_NCCL_BACKENDS_H_
#define SHOAL_BACKEND_TORCH_NCCL_BACKENDS_H_

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "backend/torch/abort_hooks.h"
#include "backend/torch/torch_nccl.h"

namespace shoal::torch_adapter {

// Torch's NCCL backends for one group: the group's own, and one for each pair of ranks that had to
// exchange messages before that one could be connected. All live as long as this, since their Works
// point to them. Thread-safe. Call it without the GIL. Failures are thrown.
class NcclBackends {
 public:
  // They take their ranks, name and timeout from `owner`, which must outlive this.
  NcclBackends(c10d::Backend& owner, c10::intrusive_ptr<c10d::Store> store,
               std::shared_ptr<TorchNccl> torch, std::shared_ptr<AbortHooks> hooks);

  // Whether all ranks have a GPU each, and have come to a call that connects the group's backend.
  bool connected() const { return connected_.load(std::memory_order_acquire); }

  // Null until it has been made.
  BackendPtr group() const;
  BackendPtr pair(int peer) const;
  std::vector<BackendPtr> all() const;

  // Makes the group's backend without waiting for a peer. Not if TorchNccl::ConnectsWhenMade.
  BackendPtr MakeUnconnected();

  // These are for all ranks together, once they are known to have a GPU each. The first comes
  // before a call that connects them if need be, and the second is for `device_id`.
  BackendPtr Connect(c10::Device device);
  void ConnectEagerly(c10::Device device, BackendPtr split_from);
  // For the result of NCCL's own split or shrink.
  void Adopt(BackendPtr backend);

  // In it, the lower of the two ranks is rank 0.
  BackendPtr ConnectPair(c10::Device device, int peer);

  void EnableTiming();

  // Only the first of these does anything, but an abort also ends a shutdown that is waiting.
  void Abort();
  void Shutdown();

 private:
  static constexpr int kGroup = -1;

  TorchNccl::Request RequestForGroup() const;
  BackendPtr Find(int peer) const;
  BackendPtr FindOrMake(int peer, const TorchNccl::Request& request);
  void Keep(int peer, const BackendPtr& backend);

  c10d::Backend& owner_;
  const std::shared_ptr<TorchNccl> torch_;
  const std::shared_ptr<AbortHooks> hooks_;
  std::atomic<bool> connected_{false};
  std::atomic<bool> timing_{false};
  std::atomic<bool> aborted_{false};
  std::atomic<bool> shut_down_{false};
  std::vector<std::once_flag> made_;  // For the group, and then for each peer.

  mutable std::mutex mutex_;               // Never held during a wait or while the GIL is taken.
  c10::intrusive_ptr<c10d::Store> store_;  // Null once closed.
  std::map<int, BackendPtr> backends_;     // By peer.
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_NCCL_BACKENDS_H_
