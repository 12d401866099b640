#include "backend/torch/gpu_calls.h"

#include <algorithm>
#include <iterator>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "allocator/allocator.h"
#include "backend/cuda/cuda_engine.h"
#include "backend/cuda/directory.h"
#include "backend/torch/cuda_streams.h"
#include "backend/torch/errors.h"
#include "backend/torch/stores.h"
#include "base/settings.h"
#include "base/status.h"
#include "collectives/group/group_context.h"
#include "cuda/gpu.h"

namespace shoal::torch_adapter {
namespace {

template <typename T>
T Checked(absl::StatusOr<T> result) {
  ThrowIfGroupError(result.status());
  return *std::move(result);
}

// A graph would replay the kernel with the same call number, and forbids looking at events.
bool Capturing(c10::Device device) {
  int capturing = 0;
  ThrowIfGroupError(SHOAL_CUDA(*Checked(cuda::Gpu::Get(device.index())), cuStreamIsCapturing,
                               CurrentTorchStream(device).cuda_handle(), &capturing));
  return capturing != 0;
}

uint64_t BytesOf(const GpuCalls::Call& call) {
  uint64_t bytes = 0;
  for (const at::Tensor& tensor : call.inputs.empty() ? call.outputs : call.inputs) {
    if (tensor.defined()) bytes += tensor.numel() * tensor.element_size();
  }
  return bytes;
}

// From what is the same on all ranks that make the same call.
bool SuitsIpc(const GpuCalls::Call& call) {
  using c10d::OpType;
  const bool one = call.type == OpType::ALLREDUCE || call.type == OpType::_ALLGATHER_BASE;
  const auto even = [&](const at::Tensor& part) { return part.numel() == call.outputs[0].numel(); };
  if (!one && call.type != OpType::ALLGATHER) return false;
  if (call.outputs.empty() || !std::ranges::all_of(call.outputs, even)) return false;
  return cuda_ipc::Suits(call.operation, DTypeOf(call.outputs[0].scalar_type()), call.op,
                         BytesOf(call));
}

// A call that is on the GPU's queue. As with NCCL, waiting for it holds back the current stream.
class QueuedWork final : public c10d::Work {
 public:
  // The current stream must be waiting for `end`.
  QueuedWork(int rank, const GpuCalls::Call& call, Event end)
      : Work(rank, call.type),
        device_(call.device),
        outputs_(call.outputs.vec()),
        end_(std::move(end)),
        written_(CurrentTorchStream(device_).Record()) {}

  bool isCompleted() override { return written_.Query(); }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return GroupException(Outcome()); }
  std::vector<at::Tensor> result() override { return outputs_; }

  bool wait(std::chrono::milliseconds timeout) override {
    if (ToDuration(timeout) > Duration::zero()) {
      ThrowIfGroupError(written_.Synchronize(Deadline::After(ToDuration(timeout))));
    }
    synchronize();
    ThrowIfGroupError(Outcome());
    return true;
  }

  void synchronize() override {
    Follow();
    Work::synchronize();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = MakeFuture(outputs_);
    Follow();  // The future takes its events from the current stream.
    future->markCompleted(c10::IValue(outputs_));
    return future;
  }

 private:
  void Follow() const {
    ThrowIfGroupError(CurrentTorchStream(device_).Wait(written_, Deadline::Never()));
  }

  absl::Status Outcome() const {
    return end_.Query() ? end_.Synchronize(Deadline::Never()) : absl::OkStatus();
  }

  const c10::Device device_;
  const std::vector<at::Tensor> outputs_;
  const Event end_;
  const Event written_;  // After any copy back into a strided output.
};

}  // namespace

GpuCalls::GpuCalls(ProcessGroup& group, std::vector<int> global_ranks,
                   const c10::intrusive_ptr<c10d::Store>& store, NcclFactory make_nccl)
    : group_(group),
      global_ranks_(std::move(global_ranks)),
      make_nccl_(std::move(make_nccl)),
      ipc_wanted_(Settings::OfThisProcess()->cuda_ipc),
      // Torch reuses the names of groups, so only this prefix is free of stale keys.
      store_(c10::make_intrusive<c10d::PrefixStore>("shoal/" + group.context().run().ToHex(),
                                                    store)) {}

GpuCalls::~GpuCalls() = default;

std::optional<WorkPtr> GpuCalls::Issue(const Call& call,
                                       absl::FunctionRef<WorkPtr(c10d::Backend&)> forward,
                                       std::optional<Batch> batch) {
  absl::Status failure = group_.failure();
  if (const std::shared_ptr<CudaEngine> ipc = failure.ok() ? Read(ipc_) : nullptr) {
    failure = ipc->failure();
    if (!failure.ok()) group_.context().Abort(failure).IgnoreError();
  }
  ThrowIfGroupError(Annotate(NameOf(call.operation), failure));

  // Before the IPC route waits for all ranks, one of which may be waiting to send to this one.
  Directory(call.device);
  if (const std::shared_ptr<CudaEngine> ipc = IpcFor(call))
    return RunOnIpc(*ipc, call, batch.value());
  FollowIpc(call.device);
  if (!GoesToNccl(call)) return std::nullopt;
  return Forward(call, forward);
}

std::shared_ptr<GpuDirectory> GpuCalls::Directory(c10::Device device) {
  std::unique_lock lock(mutex_);
  if (directory_ == nullptr && store_) {
    directory_ =
        std::make_shared<GpuDirectory>(std::make_unique<StoreFromTorch>(store_), group_.context());
  }
  std::shared_ptr<GpuDirectory> directory = directory_;
  lock.unlock();
  ThrowIfGroupError(directory ? directory->Publish(device.index(), make_nccl_ != nullptr)
                              : group_.failure());
  return directory;
}

bool GpuCalls::GoesToNccl(const Call& call) {
  const std::shared_ptr<GpuDirectory> directory = Directory(call.device);
  if (!call.peer) return Checked(directory->AllApart());
  if (!Checked(directory->Apart(*call.peer))) return false;
  // NCCL joins just the pair for a lone message, but the whole group for a batch of them.
  return !Read(coalescing_) || Checked(directory->AllApart());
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
      if (ipc_wanted_) holds.push_back(std::make_shared<c10::Storage>(tensor.storage()));
    }
  }
  std::unique_lock lock(mutex_);
  traffic_.Count(call.operation, Route::kNccl, BytesOf(call));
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
  const bool needed = ipc_wanted_ || !holds.empty();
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

void GpuCalls::FollowIpc(c10::Device device) {
  if (!ipc_wanted_ || Capturing(device)) return;
  ThrowIfGroupError(CurrentTorchStream(device).Wait(Read(last_ipc_), Deadline::Never()));
}

std::shared_ptr<CudaEngine> GpuCalls::IpcFor(const Call& call) {
  if (!ipc_wanted_ || !SuitsIpc(call) || Read(coalescing_) || Capturing(call.device)) {
    return nullptr;
  }
  std::call_once(ipc_tried_, [&] {
    const c10::intrusive_ptr<c10d::Store> store = Read(store_);
    if (!store) ThrowIfGroupError(group_.failure());
    // The group itself names a rank that is dead or disagrees sooner than a new one could.
    ThrowIfGroupError(group_.Run(shoal::Barrier()));
    if (!group_.context().topology().others().empty()) return;
    StoreFromTorch adapted(store);
    auto engine = CudaEngine::Create(adapted, group_.rank(), group_.size(), call.device.index(),
                                     {.timeout = group_.timeout(), .global_ranks = global_ranks_},
                                     {.nccl = false, .ipc = true});
    if (!engine.ok()) group_.context().Abort(engine.status()).IgnoreError();
    ThrowIfGroupError(engine.status());
    const std::lock_guard lock(mutex_);
    if ((*engine)->has_ipc()) ipc_ = *std::move(engine);
  });
  std::shared_ptr<CudaEngine> ipc = Read(ipc_);
  TORCH_CHECK(ipc == nullptr || ipc->stream().gpu() == call.device.index(),
              "shoal: with SHOAL_CUDA_IPC, a rank must use one GPU in each group");
  return ipc;
}

WorkPtr GpuCalls::RunOnIpc(CudaEngine& ipc, const Call& call, Batch batch) {
  // It follows the calls that were staged, and those that went to NCCL.
  ThrowIfGroupError(group_.RunBatch([](ProcessGroup::Runner) { return absl::OkStatus(); }));
  const Stream stream = CurrentTorchStream(call.device);
  for (const InFlight& earlier : Read(in_flight_)) {
    // That has a communicator of its own, and its peer may make this call first.
    if (earlier.lone_message) continue;
    if (earlier.work) earlier.work->synchronize();
    ThrowIfGroupError(stream.Wait(earlier.end, Deadline::Never()));
  }
  const StreamGuard guard(stream);
  Event end;
  const absl::Status status = batch([&](const Collective& collective) {
    SHOAL_ASSIGN_OR_RETURN(end, ipc.Start(collective));
    // To torch's allocator, the call then ran on the current stream.
    return stream.Wait(end, Deadline::Never());
  });
  if (!status.ok() && !absl::IsInvalidArgument(status)) {
    group_.context().Abort(status).IgnoreError();
  }
  ThrowIfGroupError(status);
  Track(nullptr, call.device, {});  // Which also forgets those that have ended.
  const std::lock_guard lock(mutex_);
  traffic_.Count(call.operation, Route::kCudaIpc, BytesOf(call));
  last_ipc_ = stream.Record();
  return c10::make_intrusive<QueuedWork>(group_.rank(), call, std::move(end));
}

WorkPtr GpuCalls::Barrier(c10d::BarrierOptions options) {
  const std::optional<c10::Device> device = Read(collective_device_);
  if (!device) return nullptr;
  FollowIpc(*device);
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
  if (const std::shared_ptr<CudaEngine> ipc = Read(ipc_)) {
    ipc->host().SetTimeout(ToDuration(timeout));
  }
}

c10d::ErrorType GpuCalls::GetError() {
  const std::shared_ptr<CudaEngine> ipc = Read(ipc_);
  if (ipc != nullptr && !ipc->failure().ok()) return c10d::ErrorType::COMM_ERROR;
  const BackendPtr nccl = Read(nccl_);
  return nccl ? nccl->getError() : c10d::ErrorType::SUCCESS;
}

void GpuCalls::Abort() {
  if (const std::shared_ptr<CudaEngine> ipc = Read(ipc_)) ipc->host().Abort();
  std::unique_lock lock(mutex_);
  const BackendPtr nccl = std::move(nccl_);  // So that Shutdown does not wait for it.
  lock.unlock();
  if (nccl) nccl->abort();
}

void GpuCalls::Shutdown() {
  std::unique_lock lock(mutex_);
  const std::vector<InFlight> in_flight = std::exchange(in_flight_, {});
  const BackendPtr nccl = std::move(nccl_);
  const std::shared_ptr<CudaEngine> ipc = std::move(ipc_);
  const auto store = std::move(store_);
  const auto directory = std::move(directory_);
  lock.unlock();
  if (ipc != nullptr) ipc->Synchronize().IgnoreError();
  if (!nccl) return;
  // Its shutdown waits for peers, which a failed group may not have.
  group_.failure().ok() ? nccl->shutdown() : nccl->abort();
}

}  // namespace shoal::torch_adapter
