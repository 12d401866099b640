#include "backend/torch/nccl_backends.h"

#include <algorithm>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "backend/torch/torch_versions.h"

namespace shoal::torch_adapter {

NcclBackends::NcclBackends(c10d::Backend& owner, c10::intrusive_ptr<c10d::Store> store,
                           std::shared_ptr<TorchNccl> torch, std::shared_ptr<AbortHooks> hooks)
    : owner_(owner),
      torch_(std::move(torch)),
      hooks_(std::move(hooks)),
      made_(owner.getSize() + 1),
      store_(std::move(store)) {}

BackendPtr NcclBackends::group() const { return Find(kGroup); }
BackendPtr NcclBackends::pair(int peer) const { return Find(peer); }

BackendPtr NcclBackends::Find(int peer) const {
  const std::lock_guard lock(mutex_);
  const auto found = backends_.find(peer);
  return found == backends_.end() ? nullptr : found->second;
}

std::vector<BackendPtr> NcclBackends::all() const {
  const std::lock_guard lock(mutex_);
  std::vector<BackendPtr> all;
  for (const auto& [peer, backend] : backends_) all.push_back(backend);
  return all;
}

TorchNccl::Request NcclBackends::RequestForGroup() const {
  const OptionsPtr options = owner_.getBackendOptions();
  const std::lock_guard lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, store_, "shoal: the group has been destroyed");
  return {store_,
          owner_.getRank(),
          owner_.getSize(),
          options->timeout,
          options->global_ranks_in_group,
          owner_.getGroupUid(),
          owner_.getGroupDesc()};
}

BackendPtr NcclBackends::FindOrMake(int peer, const TorchNccl::Request& request) {
  std::call_once(made_[peer + 1], [&] { Keep(peer, torch_->Make(request)); });
  return Find(peer);
}

void NcclBackends::Keep(int peer, const BackendPtr& backend) {
#if SHOAL_TORCH_FROM(15)
  if (backend->supportsAbortHooks()) {
    backend->registerAbortHook(0, [hooks = hooks_] { hooks->Run(); });
  }
#endif
  {
    const std::lock_guard lock(mutex_);
    backends_[peer] = backend;
  }
  if (timing_) backend->enableCollectivesTiming();
  if (aborted_) backend->abort();  // That happened while it was being made.
}

BackendPtr NcclBackends::MakeUnconnected() {
  BackendPtr known = group();
  return known ? known : FindOrMake(kGroup, RequestForGroup());
}

BackendPtr NcclBackends::Connect(c10::Device device) {
  BackendPtr backend = group();
  if (!backend) {
    TorchNccl::Request request = RequestForGroup();
    // An older backend that is not bound serves several GPUs of one rank.
    if (torch_->ConnectsWhenMade()) request.bound_to = device;
    backend = FindOrMake(kGroup, request);
  }
  connected_.store(true, std::memory_order_release);
  return backend;
}

void NcclBackends::ConnectEagerly(c10::Device device, BackendPtr split_from) {
  TorchNccl::Request request = RequestForGroup();
  request.bound_to = device;
  request.split_from = std::move(split_from);
  const BackendPtr backend = FindOrMake(kGroup, request);
  backend->setBoundDeviceId(device);
  if (backend->supportsSplitting()) backend->eagerConnectSingleDevice(device);  // As torch asks.
  connected_.store(true, std::memory_order_release);
}

void NcclBackends::Adopt(BackendPtr backend) {
  std::call_once(made_[0], [&] { Keep(kGroup, backend); });
  connected_.store(true, std::memory_order_release);
}

BackendPtr NcclBackends::ConnectPair(c10::Device device, int peer) {
  if (BackendPtr known = pair(peer)) return known;
  TorchNccl::Request request = RequestForGroup();
  const int low = std::min(request.rank, peer);
  const int high = std::max(request.rank, peer);
  const auto global = [&](int rank) -> uint64_t {
    return request.global_ranks.empty() ? rank : request.global_ranks[rank];
  };
  const std::string suffix = c10::str(":pair:", low, "-", high);
  request.store = c10::make_intrusive<c10d::PrefixStore>(suffix, request.store);
  request.global_ranks = {global(low), global(high)};
  request.rank = request.rank == low ? 0 : 1;
  request.size = 2;
  request.name += suffix;
  request.description += suffix;
  if (torch_->ConnectsWhenMade()) request.bound_to = device;
  return FindOrMake(peer, request);
}

void NcclBackends::EnableTiming() {
  timing_ = true;
  for (const BackendPtr& backend : all()) backend->enableCollectivesTiming();
}

void NcclBackends::Abort() {
  if (aborted_.exchange(true)) return;
  for (const BackendPtr& backend : all()) backend->abort();
}

void NcclBackends::Shutdown() {
  std::unique_lock lock(mutex_);
  const auto store = std::move(store_);
  lock.unlock();
  if (aborted_ || shut_down_.exchange(true)) return;
  for (const BackendPtr& backend : all()) backend->shutdown();
}

}  // namespace shoal::torch_adapter
