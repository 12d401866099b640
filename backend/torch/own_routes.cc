#include "backend/torch/own_routes.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "backend/cuda/cuda_engine.h"
#include "backend/cuda/route_choice.h"
#include "backend/cuda/staging.h"
#include "backend/engine.h"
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

GpuCallFacts FactsOf(const GpuCall& call, bool coalescing) {
  using c10d::OpType;
  const bool single = call.type == OpType::ALLREDUCE || call.type == OpType::ALLGATHER ||
                      call.type == OpType::_ALLGATHER_BASE;
  const auto even = [&](const at::Tensor& part) { return part.numel() == call.outputs[0].numel(); };
  if (!single || call.outputs.empty() || !std::ranges::all_of(call.outputs, even)) {
    return {call.operation};
  }
  return {.operation = call.operation,
          .dtype = DTypeOf(call.outputs[0].scalar_type()),
          .op = call.op,
          .part_bytes = call.bytes(),
          .deferred = coalescing || Capturing(call.device)};
}

// One of torch's own, since a tensor that is not contiguous is copied by torch.
c10::Stream SideStream(c10::Device device) {
  return TorchCuda().getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

// Runs `batch`, whose calls `stream` is made to wait for. To torch's allocator, they then ran on
// that stream. `end` is the last one's event.
absl::Status RunOnEngine(CudaEngine& engine, ProcessGroup::Runner run, OwnRoutes::Batch batch,
                         const Stream& stream, Event& end) {
  return batch([&](const Collective& collective) {
    SHOAL_ASSIGN_OR_RETURN(end, engine.Start(run, collective, stream));
    return stream.Wait(end, Deadline::Never());
  });
}

void RefuseCapture(const GpuCall& call) {
  if (!Capturing(call.device)) return;
  ThrowIfGroupError(absl::FailedPreconditionError(
      c10::str(NameOf(call.operation),
               ": a CUDA graph can't capture a call that is copied through the host, as it is when "
               "ranks share a GPU or torch has no NCCL")));
}

// A call that is on the GPU's queue. As with NCCL, waiting for it holds back the current stream.
class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(int rank, const GpuCall& call, Event end, Event written)
      : Work(rank, call.type),
        device_(call.device),
        outputs_(call.outputs.vec()),
        end_(std::move(end)),
        written_(std::move(written)) {}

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

bool Capturing(c10::Device device) {
  auto* const stream = static_cast<CUstream_st*>(TorchCuda().getStream(device).native_handle());
  if (stream == nullptr) return false;  // CUDA's default stream can't be captured.
  int capturing = 0;
  ThrowIfGroupError(SHOAL_CUDA(*Checked(cuda::Gpu::Get(device.index())), cuStreamIsCapturing,
                               stream, &capturing));
  return capturing != 0;
}

OwnRoutes::OwnRoutes(ProcessGroup& group, c10::intrusive_ptr<c10d::Store> store, bool has_nccl,
                     Forwarded& forwarded)
    : group_(group),
      forwarded_(forwarded),
      ipc_wanted_(Settings::OfThisProcess()->cuda_ipc),
      store_(std::make_unique<StoreFromTorch>(std::move(store))),
      engine_(std::make_shared<CudaEngine>(group, *store_,
                                           GpuLinks{.nccl = has_nccl, .ipc = ipc_wanted_})) {}

OwnRoutes::~OwnRoutes() { engine_->directory().Close(); }

void OwnRoutes::ThrowIfFailed(Operation operation) {
  absl::Status failure = group_.failure();
  if (failure.ok() && ipc_wanted_) failure = engine_->failure();
  if (!failure.ok()) ThrowIfGroupError(Annotate(NameOf(operation), failure));
}

bool OwnRoutes::AllApart(c10::Device device) {
  return Checked(engine_->directory().AllApart(device.index()));
}

bool OwnRoutes::Apart(c10::Device device, int peer) {
  return Checked(engine_->directory().Apart(device.index(), peer));
}

std::optional<WorkPtr> OwnRoutes::TryRun(const GpuCall& call, std::optional<Batch> batch,
                                         bool coalescing) {
  if (!engine_->may_have_ipc()) return std::nullopt;
  // Loading the kernel may wait for all of the GPU's work, so it comes before any that needs peers.
  if (!Capturing(call.device)) ThrowIfGroupError(engine_->Open(call.device.index()));
  const GpuCallFacts facts = FactsOf(call, coalescing);
  const auto takes_kernel = [&] {
    return ChooseRoute({.ipc = engine_->may_have_ipc()}, facts) == Route::kCudaIpc;
  };
  // If the kernel turns out not to work, the engine can stage the call but not forward it.
  if (takes_kernel() && AllApart(call.device)) ThrowIfGroupError(engine_->ConnectIpc());
  if (takes_kernel()) return RunOnIpc(call, batch.value());
  FollowIpc(call.device);
  return std::nullopt;
}

void OwnRoutes::FollowIpc(c10::Device device) {
  if (!ipc_wanted_ || Capturing(device)) return;
  ThrowIfGroupError(CurrentTorchStream(device).Wait(Read(last_ipc_), Deadline::Never()));
}

WorkPtr OwnRoutes::RunOnIpc(const GpuCall& call, Batch batch) {
  // As with NCCL, an asynchronous call holds the caller's stream back only in Work.wait.
  c10::OptionalStreamGuard guard;
  if (call.asynchronous) {
    const Event ready = CurrentTorchStream(call.device).Record();
    guard.reset_stream(SideStream(call.device));
    ThrowIfGroupError(CurrentTorchStream(call.device).Wait(ready, Deadline::Never()));
  }
  FollowIpc(call.device);  // For the copy back into an output that is not contiguous.
  forwarded_.Follow(call.device);
  const Stream stream = CurrentTorchStream(call.device);
  Event end;
  ThrowIfGroupError(group_.RunBatch(
      [&](ProcessGroup::Runner run) { return RunOnEngine(*engine_, run, batch, stream, end); }));

  Held own = {stream.Record()};
  WorkPtr work = c10::make_intrusive<QueuedWork>(group_.rank(), call, std::move(end), own.end);
  for (const at::TensorList tensors : {call.inputs, call.outputs}) {
    for (const at::Tensor& tensor : tensors) own.storages.push_back(tensor.storage());
  }
  std::vector<Held> ended;  // Released without the lock, as that can take the GIL.
  const std::lock_guard lock(mutex_);
  const auto running = std::ranges::find_if(held_, [](const Held& h) { return !h.end.Query(); });
  std::move(held_.begin(), running, std::back_inserter(ended));
  held_.erase(held_.begin(), running);
  last_ipc_ = own.end;
  if (call.asynchronous) held_.push_back(std::move(own));
  return work;
}

std::function<absl::Status(ProcessGroup::Runner, OwnRoutes::Batch)> OwnRoutes::Stage(
    const GpuCall& call) {
  RefuseCapture(call);
  return [engine = engine_, &group = group_, device = call.device,
          ready = CurrentTorchStream(call.device).Record()](ProcessGroup::Runner run, Batch batch) {
    const c10::StreamGuard guard(SideStream(device));
    const Stream side = CurrentTorchStream(device);
    SHOAL_RETURN_IF_ERROR(side.Wait(ready, Deadline::Never()));
    Event end;
    SHOAL_RETURN_IF_ERROR(RunOnEngine(*engine, run, batch, side, end));
    SHOAL_RETURN_IF_ERROR(group.engine().AwaitEvent(side.Record(), group.timeout()));
    // The engine gives the kernel each part of a coalesced call that suits it.
    return engine->may_have_ipc() ? end.Synchronize(Deadline::Never()) : absl::OkStatus();
  };
}

void OwnRoutes::Stage(const GpuCall& call, DenseTensor& message, Access access) {
  RefuseCapture(call);
  // A stream of the message's own, as its data may arrive while any other is waiting for a peer.
  const Stream stream = Checked(Stream::Cuda(call.device.index()));
  const PinnedCopy copy = Checked(PinnedCopy::For(message.buffer(), stream));
  absl::Status status = stream.Wait(CurrentTorchStream(call.device).Record(), Deadline::Never());
  if (status.ok() && access != Access::kWrite) status = copy.Download();
  if (status.ok()) status = group_.engine().AwaitEvent(stream.Record(), group_.timeout());
  ThrowIfGroupError(Annotate(NameOf(call.operation), status));
  message.Stage(copy.host(), [copy, stream, access] {
    if (access == Access::kRead) return;
    ThrowIfGroupError(copy.Upload());
    ThrowIfGroupError(stream.Record().Synchronize(Deadline::Never()));
  });
}

void OwnRoutes::Publish(const GpuCall& call) {
  const std::lock_guard lock(mutex_);
  group_.engine().traffic().Count(call.operation, Route::kNccl, call.bytes());
}

bool OwnRoutes::failed() { return ipc_wanted_ && !engine_->failure().ok(); }

void OwnRoutes::Shutdown() {
  if (!Read(last_ipc_).Query()) engine_->Synchronize().IgnoreError();
  engine_->directory().Close();
  std::unique_lock lock(mutex_);
  const std::vector<Held> held = std::exchange(held_, {});
  const std::unique_ptr<Store> store = std::move(store_);
  lock.unlock();
}

}  // namespace shoal::torch_adapter
