#include "backend/torch/gpu_calls.h"

#include <algorithm>
#include <iterator>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "allocator/allocator.h"
#include "backend/torch/cuda_streams.h"
#include "backend/torch/errors.h"
#include "collectives/group/group_context.h"

namespace shoal::torch_adapter {
GpuCalls::GpuCalls(ProcessGroup& group, const c10::intrusive_ptr<c10d::Store>& store,
                   NcclFactory make_nccl)
    : group_(group),
      make_nccl_(std::move(make_nccl)),
      // Torch reuses the names of groups, so only this prefix is free of stale keys.
      store_(
          c10::make_intrusive<c10d::PrefixStore>("shoal/" + group.context().run().ToHex(), store)),
      own_(group, store, make_nccl_ != nullptr, *this) {}

GpuCalls::~GpuCalls() = default;

std::optional<WorkPtr> GpuCalls::Issue(const Call& call,
                                       absl::FunctionRef<WorkPtr(c10d::Backend&)> forward,
                                       std::optional<Batch> batch) {
  own_.ThrowIfFailed(call.operation);
  if (std::optional<WorkPtr> work = own_.TryRun(call, batch, Read(coalescing_))) return work;
  if (!GoesToNccl(call)) return std::nullopt;
  return Forward(call, forward);
}

bool GpuCalls::GoesToNccl(const Call& call) {
  if (!call.peer) return own_.AllApart(call.device);
  if (!own_.Apart(call.device, *call.peer)) return false;
  // NCCL joins just the pair for a lone message, but the whole group for a batch of them.
  return !Read(coalescing_) || own_.AllApart(call.device);
}

GpuCalls::BackendPtr GpuCalls::Nccl(c10::Device device) {
  std::call_once(nccl_made_, [&] {
    const c10::intrusive_ptr<c10d::Store> store = Read(store_);
    if (!store) ThrowIfGroupError(group_.failure());
    BackendPtr nccl = make_nccl_(store);
    nccl->setBoundDeviceId(device);  // Newer torch would guess one from the rank.
    const std::lock_guard lock(mutex_);
    nccl_ = std::move(nccl);
  });
  BackendPtr nccl = Read(nccl_);
  if (!nccl) ThrowIfGroupError(group_.failure());
  return nccl;
}

WorkPtr GpuCalls::Forward(const Call& call, absl::FunctionRef<WorkPtr(c10d::Backend&)> forward) {
  const BackendPtr nccl = Nccl(call.device);
  Holds holds;
  for (const at::TensorList tensors : {call.inputs, call.outputs}) {
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.defined() || !tensor.has_storage()) continue;
      if (auto block = Retain(tensor.storage().data())) holds.push_back(std::move(block));
      if (own_.ipc_wanted()) holds.push_back(std::make_shared<c10::Storage>(tensor.storage()));
    }
  }
  own_.Publish(call);
  std::unique_lock lock(mutex_);
  if (!call.peer) collective_device_ = call.device;
  const bool coalescing = coalescing_;
  const bool first = coalescing && !std::exchange(coalescing_device_, call.device);
  if (coalescing) std::ranges::move(holds, std::back_inserter(coalesced_holds_));
  lock.unlock();

  if (first) nccl->startCoalescing();
  WorkPtr work = forward(*nccl);
  if (!coalescing) Track(work, call.device, std::move(holds), call.peer.has_value());
  return work;
}

void GpuCalls::Track(WorkPtr work, c10::Device device, Holds holds, bool lone_message) {
  std::vector<InFlight> calls;
  const bool needed = own_.ipc_wanted() || !holds.empty();
  if (const std::lock_guard lock(mutex_); !needed && in_flight_.empty()) return;
  if (Capturing(device)) return;  // The tensors of a graph are its owner's to keep.
  {
    const std::lock_guard lock(mutex_);
    calls.swap(in_flight_);
  }
  // Unlocked, since a Work holds tensors, and releasing one can take the GIL.
  std::erase_if(calls,
                [](const InFlight& c) { return c.work ? c.work->isCompleted() : c.end.Query(); });
  if (needed) {
    Event end = work ? Event() : CurrentTorchStream(device).Record();
    calls.push_back({std::move(work), std::move(end), std::move(holds), lone_message});
  }
  const std::lock_guard lock(mutex_);
  std::ranges::move(calls, std::back_inserter(in_flight_));
}

void GpuCalls::Follow(c10::Device device) {
  for (const InFlight& earlier : Read(in_flight_)) {
    // That has a communicator of its own, and its peer may make the next call first.
    if (earlier.lone_message) continue;
    if (earlier.work) earlier.work->synchronize();
    ThrowIfGroupError(CurrentTorchStream(device).Wait(earlier.end, Deadline::Never()));
  }
  Track(nullptr, device, {});  // Which also forgets those that have ended.
}

WorkPtr GpuCalls::Barrier(c10d::BarrierOptions options) {
  const std::optional<c10::Device> device = Read(collective_device_);
  if (!device) return nullptr;
  own_.FollowIpc(*device);
  options.device = device;
  options.device_ids = {device->index()};
  WorkPtr work = Nccl(*device)->barrier(options);
  Track(work, *device, {});
  return work;
}

void GpuCalls::StartCoalescing() {
  const std::lock_guard lock(mutex_);
  coalescing_ = true;
}

WorkPtr GpuCalls::EndCoalescing() {
  std::unique_lock lock(mutex_);
  coalescing_ = false;
  const std::optional<c10::Device> device = std::exchange(coalescing_device_, std::nullopt);
  Holds holds = std::exchange(coalesced_holds_, {});
  lock.unlock();
  if (!device) return nullptr;
  WorkPtr work = Nccl(*device)->endCoalescing();
  Track(work, *device, std::move(holds));
  return work;
}

void GpuCalls::SetTimeout(std::chrono::milliseconds timeout) {
  if (const BackendPtr nccl = Read(nccl_)) nccl->setTimeout(timeout);
}

c10d::ErrorType GpuCalls::GetError() {
  if (own_.failed()) return c10d::ErrorType::COMM_ERROR;
  const BackendPtr nccl = Read(nccl_);
  return nccl ? nccl->getError() : c10d::ErrorType::SUCCESS;
}

void GpuCalls::Abort() { AbortNccl(); }

void GpuCalls::AbortNccl() {
  std::unique_lock lock(mutex_);
  const BackendPtr nccl = std::move(nccl_);  // So that Shutdown does not wait for it.
  lock.unlock();
  if (nccl) nccl->abort();
}

void GpuCalls::Shutdown() {
  std::unique_lock lock(mutex_);
  const std::vector<InFlight> in_flight = std::exchange(in_flight_, {});
  const BackendPtr nccl = std::move(nccl_);
  const auto store = std::move(store_);
  lock.unlock();
  own_.Shutdown();
  if (!nccl) return;
  // Its shutdown waits for peers, which a failed group may not have.
  group_.failure().ok() ? nccl->shutdown() : nccl->abort();
}

}  // namespace shoal::torch_adapter
