#include "backend/torch/gpu_calls.h"

#include <algorithm>
#include <iterator>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "allocator/allocator.h"
#include "backend/torch/cuda_streams.h"
#include "backend/torch/errors.h"
#include "collectives/group/group_context.h"

namespace shoal::torch_adapter {
namespace {

WorkPtr SendOrReceive(c10d::Backend& nccl, const GpuCall& call, int peer, int tag) {
  std::vector<at::Tensor> tensors = call.outputs.vec();
  return call.type == c10d::OpType::SEND ? nccl.send(tensors, peer, tag)
                                         : nccl.recv(tensors, peer, tag);
}

std::optional<c10::Device> GpuNamedBy(const c10d::BarrierOptions& options) {
  if (!options.device_ids.empty()) return DeviceOf(static_cast<int>(options.device_ids[0]));
  const bool named = options.device && options.device->is_cuda() && options.device->has_index();
  return named ? options.device : std::nullopt;
}

std::string KeyOfOffers(uint64_t barrier) { return "offers/" + std::to_string(barrier); }

}  // namespace

GpuCalls::GpuCalls(c10d::Backend& owner, ProcessGroup& group,
                   const c10::intrusive_ptr<c10d::Store>& store, std::shared_ptr<TorchNccl> torch,
                   std::shared_ptr<AbortHooks> hooks, bool as_gloo)
    : group_(group),
      torch_(std::move(torch)),
      hooks_(std::move(hooks)),
      // Torch reuses the names of groups, so only this prefix is free of stale keys.
      store_(
          c10::make_intrusive<c10d::PrefixStore>("shoal/" + group.context().run().ToHex(), store)),
      nccl_(owner, store_, torch_, hooks_),
      own_(group, store, torch_ != nullptr, as_gloo, *this),
      watch_(group, nccl_, *hooks_) {}

GpuCalls::~GpuCalls() = default;

void GpuCalls::ServeCuda() {
  serves_cuda_ = true;
  if (torch_ && torch_->CudaInUse() && !torch_->ConnectsWhenMade()) nccl_.MakeUnconnected();
}

void GpuCalls::ConnectEagerly(c10::Device device, BackendPtr split_from) {
  if (!torch_ || !device.is_cuda() || nccl_.connected()) return;
  NoteCall(device);
  if (own_.AllApart(device)) nccl_.ConnectEagerly(device, std::move(split_from));
}

void GpuCalls::Adopt(BackendPtr backend, GpuCalls& parent) {
  NoteCall(parent.Read(parent.last_device_).value());
  nccl_.Adopt(std::move(backend));
}

BackendPtr GpuCalls::NcclOnDemand() {
  if (BackendPtr made = nccl_.group()) return made;
  if (!torch_ || !serves_cuda_ || !torch_->CudaInUse()) return nullptr;
  if (!torch_->ConnectsWhenMade()) return nccl_.MakeUnconnected();
  std::optional<c10::Device> device = Read(last_device_);
  if (!device) device = torch_->CurrentGpu();
  if (!device || !own_.AllApart(*device)) return nullptr;
  NoteCall(*device);
  return nccl_.Connect(*device);
}

// Says whether calls are being coalesced.
bool GpuCalls::NoteCall(c10::Device device) {
  const std::lock_guard lock(mutex_);
  last_device_ = device;
  return window_.has_value();
}

std::optional<WorkPtr> GpuCalls::Issue(const Call& call, NcclCall forward, Batch batch) {
  own_.ThrowIfFailed(call.operation);
  const bool coalescing = NoteCall(call.device);
  const bool apart = nccl_.connected() || own_.AllApart(call.device);
  const Route route = own_.Choose(call, apart, coalescing || estimating_);
  if (route == Route::kStaged) return std::nullopt;
  if (route == Route::kCudaIpc && !apart) return own_.RunOnIpc(call, batch);
  if (route == Route::kCudaIpc) {
    WorkPtr work = watch_.RunOnIpc(
        call, [&] { return own_.ConnectIpc() ? own_.RunOnIpc(call, batch) : nullptr; });
    // A capture goes to NCCL, and can't connect it. The calls that warm it up may all come here.
    if (work && !nccl_.connected()) BarrierOnNccl(call.device, {});
    if (work) return work;
  }
  return Watched(call, coalescing,
                 [&] { return ForwardToGroup(call, nccl_.Connect(call.device), forward); });
}

std::optional<WorkPtr> GpuCalls::Post(const Call& call, int tag) {
  own_.ThrowIfFailed(call.operation);
  const bool coalescing = NoteCall(call.device);
  own_.Prepare(call.device);
  const int peer = call.peer.value();
  const Path path = PathOfMessage(call, coalescing);
  if (path == Path::kStaged) {
    own_.FollowIpc(call.device);
    return std::nullopt;
  }
  return Watched(call, coalescing, [&] {
    if (path == Path::kGroup) {
      return ForwardToGroup(call, nccl_.MakeUnconnected(), [&](c10d::Backend& nccl) {
        return SendOrReceive(nccl, call, peer, tag);
      });
    }
    Message message = {call, call.outputs[0], tag};
    message.call.outputs = {};
    if (const std::lock_guard lock(mutex_); window_) {
      window_->for_pairs[peer].push_back(std::move(message));
      return WorkPtr();
    }
    Holds holds;
    WorkPtr work = PostToPair(*nccl_.ConnectPair(call.device, peer), message, holds);
    Track(work, call.device, std::move(holds), /*lone_message=*/true);
    return work;
  });
}

// `forward` also connects what the call needs, as that is where a dead peer would hold it up.
WorkPtr GpuCalls::Watched(const Call& call, bool coalescing, absl::FunctionRef<WorkPtr()> forward,
                          NcclWatch::HostWait host_wait) {
  if (estimating_) {
    if (host_wait) (*host_wait)();
    return forward();
  }
  const auto after_ipc = [&] { return own_.AfterIpc(call, coalescing, forward); };
  return watch_.Forward(call, coalescing, after_ipc, host_wait);
}

// On "nccl" the whole group may be connected where here it is not yet: torch connects it when it is
// made (from 2.15), and in barriers and object collectives, which here may stay on the host. A
// message must then not wait for a third rank, so its two ranks connect a backend of their own.
// They keep to it, or a send from before the group's connection would miss a receive from after.
GpuCalls::Path GpuCalls::PathOfMessage(const Call& call, bool coalescing) {
  const int peer = call.peer.value();
  const bool has_pair = nccl_.pair(peer) != nullptr;
  if (nccl_.connected() && !has_pair) return Path::kGroup;
  // An older backend connects just the pair for a lone message, but the whole group for a batch.
  const bool older = torch_ && !torch_->ConnectsWhenMade();
  if (has_pair) return older && !coalescing ? Path::kGroup : Path::kPair;
  if (older && coalescing && !HadCollective() && own_.AllApart(call.device)) {
    nccl_.Connect(call.device);
    return Path::kGroup;
  }
  if (peer == group_.rank() || !own_.Apart(call.device, peer)) return Path::kStaged;
  return older && !coalescing ? Path::kGroup : Path::kPair;
}

bool GpuCalls::HadCollective() {
  if (group_.calls() > 0) return true;
  // One that is queued counts too.
  ThrowIfGroupError(group_.RunBatch([](ProcessGroup::Runner) { return absl::OkStatus(); }));
  return group_.calls() > 0;
}

WorkPtr GpuCalls::PostToPair(c10d::Backend& pair, const Message& message, Holds& holds) {
  Call call = message.call;
  call.outputs = message.tensor;
  const auto forward = [&](c10d::Backend& nccl) {
    return SendOrReceive(nccl, call, 1 - nccl.getRank(), message.tag);
  };
  return Forward(call, pair, forward, holds);
}

WorkPtr GpuCalls::ForwardToGroup(const Call& call, const BackendPtr& nccl, NcclCall forward) {
  std::unique_lock lock(mutex_);
  const bool opens = window_ && !std::exchange(window_->nccl, nccl);
  lock.unlock();
  if (opens) nccl->startCoalescing();
  Holds holds;
  WorkPtr work = Forward(call, *nccl, forward, holds);
  lock.lock();
  if (window_) {
    window_->device = call.device;
    std::ranges::move(holds, std::back_inserter(window_->holds));
    return work;
  }
  lock.unlock();
  Track(work, call.device, std::move(holds), call.peer.has_value());
  return work;
}

// Every collective and message that goes to NCCL passes here. Adds to `holds` what must be kept
// until it has ended.
WorkPtr GpuCalls::Forward(const Call& call, c10d::Backend& nccl, NcclCall forward, Holds& holds) {
  if (estimating_) return forward(nccl);
  for (const at::TensorList tensors : {call.inputs, call.outputs}) {
    for (const at::Tensor& tensor : tensors) {
      if (!tensor.defined() || !tensor.has_storage()) continue;
      const c10::Storage& storage = tensor.storage();
      if (auto block = Retain(storage.data())) holds.push_back(std::move(block));
      if (own_.ipc_wanted() || storage.unsafeGetStorageImpl()->received_cuda()) {
        holds.push_back(std::make_shared<c10::Storage>(storage));
      }
    }
  }
  return forward(nccl);
}

void GpuCalls::Track(WorkPtr work, c10::Device device, Holds holds, bool lone_message) {
  std::vector<InFlight> calls;
  const bool needed = own_.ipc_wanted() || !holds.empty();
  if (const std::lock_guard lock(mutex_); !needed && in_flight_.empty()) return;
  if (estimating_ || Capturing(device)) return;  // The tensors of a graph are its owner's to keep.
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
    // Its peer may make the next call first.
    if (earlier.lone_message) continue;
    if (earlier.work) earlier.work->synchronize();
    ThrowIfGroupError(CurrentTorchStream(device).Wait(earlier.end, Deadline::Never()));
  }
  Track(nullptr, device, {});  // Which also forgets those that have ended.
}

// NCCL's barrier waits for the current stream, and connects the group. Until that is connected, the
// host waits for the stream itself. And at its first barrier with a GPU, each rank offers that GPU
// in the store: if all do so at the same barrier, all go on to NCCL's.
GpuCalls::BarrierPlan GpuCalls::PlanBarrier(const c10d::BarrierOptions& options) {
  if (!serves_cuda_ || !torch_) return {};
  BarrierPlan plan = {.number = ++barriers_};
  std::optional<c10::Device> chosen = Read(last_device_);
  if (!chosen && !torch_->CudaInUse()) return plan;
  if (!chosen) chosen = GpuNamedBy(options);
  const std::optional<c10::Device> device = chosen ? chosen : torch_->CurrentGpu();
  if (!device || Capturing(*device)) return plan;
  plan.earlier = CurrentTorchStream(*device).Record();
  const c10::intrusive_ptr<c10d::Store> store = Read(store_);
  if (has_offered_ || options.asyncOp || !store) return plan;
  plan.offered = chosen ? chosen : torch_->UsualGpu();
  if (plan.offered) {
    has_offered_ = true;
    store->add(KeyOfOffers(plan.number), 1);
  }
  return plan;
}

void GpuCalls::ConnectIfAllOffered(const BarrierPlan& plan) {
  const c10::intrusive_ptr<c10d::Store> store = plan.offered ? Read(store_) : nullptr;
  if (!store) return;
  try {
    if (store->add(KeyOfOffers(plan.number), 0) < group_.size()) return;
  } catch (const c10::DistError&) {
    return;  // The store's host has left, so it was not waiting to connect.
  }
  if (!own_.AllApart(*plan.offered)) return;
  NoteCall(*plan.offered);
  nccl_.Connect(*plan.offered);
}

WorkPtr GpuCalls::Barrier(const c10d::BarrierOptions& options,
                          absl::FunctionRef<void(const Event&)> on_host) {
  const auto device = [&] {
    const std::optional<c10::Device> named = GpuNamedBy(options);
    return named ? *named : Read(last_device_).value();
  };
  // The watcher must see the call while it waits on the host, as a peer may be in another on NCCL.
  const auto meet = [&] { on_host({}); };
  if (nccl_.connected()) return BarrierOnNccl(device(), options, meet);
  const BarrierPlan plan = PlanBarrier(options);
  on_host(plan.earlier);
  ConnectIfAllOffered(plan);
  return nccl_.connected() ? BarrierOnNccl(device(), options) : nullptr;
}

WorkPtr GpuCalls::BarrierOnNccl(c10::Device device, c10d::BarrierOptions options,
                                NcclWatch::HostWait host_wait) {
  options.device = device;
  options.device_ids = {device.index()};
  const Call call = {c10d::OpType::BARRIER, Operation::kBarrier, device};
  const auto forward = [&] {
    return ForwardToGroup(call, nccl_.Connect(device),
                          [&](c10d::Backend& nccl) { return nccl.barrier(options); });
  };
  return Watched(call, NoteCall(device), forward, host_wait);
}

// Torch also opens a window around the aborts of all groups, so that none waits for another's.
void GpuCalls::StartCoalescing() {
  const BackendPtr nccl = nccl_.connected() ? nccl_.group() : nullptr;
  if (const std::lock_guard lock(mutex_); !window_) {
    window_ = {nccl};
  } else {
    return;
  }
  if (nccl) nccl->startCoalescing();
}

std::vector<WorkPtr> GpuCalls::EndCoalescing() {
  return watch_.EndCoalescing([this] { return CloseWindow(); });
}

std::vector<WorkPtr> GpuCalls::CloseWindow() {
  std::unique_lock lock(mutex_);
  Window window = std::exchange(window_, std::nullopt).value_or(Window());
  lock.unlock();
  std::vector<WorkPtr> works;
  if (window.nccl) {
    WorkPtr work = window.nccl->endCoalescing();
    if (window.device) Track(works.emplace_back(work), *window.device, std::move(window.holds));
  }
  // Connecting blocks. As all ranks take their peers in rising order, they can't wait in a circle.
  for (const auto& [peer, messages] : window.for_pairs) {
    const c10::Device device = messages[0].call.device;
    const BackendPtr pair = nccl_.ConnectPair(device, peer);
    Holds holds;
    pair->startCoalescing();
    for (const Message& message : messages) PostToPair(*pair, message, holds);
    Track(works.emplace_back(pair->endCoalescing()), device, std::move(holds),
          /*lone_message=*/true);
  }
  return works;
}

void GpuCalls::SetTimeout(std::chrono::milliseconds timeout) {
  for (const BackendPtr& nccl : nccl_.all()) nccl->setTimeout(timeout);
}

c10d::ErrorType GpuCalls::GetError() {
  if (own_.failed()) return c10d::ErrorType::COMM_ERROR;
  for (const BackendPtr& nccl : nccl_.all()) {
    if (const c10d::ErrorType error = nccl->getError(); error != c10d::ErrorType::SUCCESS) {
      return error;
    }
  }
  return c10d::ErrorType::SUCCESS;
}

void GpuCalls::Abort() {
  watch_.Close(/*finished=*/false);
  nccl_.Abort();
}

void GpuCalls::Shutdown() {
  std::unique_lock lock(mutex_);
  const std::vector<InFlight> in_flight = std::exchange(in_flight_, {});
  const auto store = std::move(store_);
  lock.unlock();
  own_.Shutdown();
  // NCCL's shutdown waits for peers, which a failed group may not have.
  if (store && !group_.failure().ok()) {
    watch_.AwaitOutcome();
    nccl_.Abort();
  }
  nccl_.Shutdown();
  watch_.Close(/*finished=*/true);
}

}  // namespace shoal::torch_adapter
