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
#include "backend/torch/timeouts.h"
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

// Makes one current that follows the work of the current stream.
void MoveToSideStream(c10::Device device, c10::OptionalStreamGuard& guard) {
  const Event ready = CurrentTorchStream(device).Record();
  guard.reset_stream(SideStream(device));
  ThrowIfGroupError(CurrentTorchStream(device).Wait(ready, Deadline::Never()));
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
    if (const std::optional<Duration> limit = TimeoutIfSet(timeout)) {
      ThrowIfGroupError(written_.Synchronize(Deadline::After(*limit)));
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

bool Capturing(const c10::Stream& stream) {
  auto* const handle = static_cast<CUstream_st*>(stream.native_handle());
  if (handle == nullptr) return false;  // CUDA's default stream can't be captured.
  int capturing = 0;
  ThrowIfGroupError(SHOAL_CUDA(*Checked(cuda::Gpu::Get(stream.device_index())), cuStreamIsCapturing,
                               handle, &capturing));
  return capturing != 0;
}

bool Capturing(c10::Device device) { return Capturing(TorchCuda().getStream(device)); }

OwnRoutes::OwnRoutes(ProcessGroup& group, c10::intrusive_ptr<c10d::Store> store, bool has_nccl,
                     bool as_gloo, Forwarded& forwarded)
    : group_(group),
      forwarded_(forwarded),
      as_gloo_(as_gloo),
      ipc_wanted_(!as_gloo && Settings::OfThisProcess()->cuda_ipc),
      store_(std::make_unique<StoreFromTorch>(std::move(store))),
      engine_(std::make_shared<CudaEngine>(
          group, *store_, GpuLinks{.nccl = has_nccl, .ipc = ipc_wanted_, .host_peers = as_gloo})) {}

OwnRoutes::~OwnRoutes() { engine_->directory().Close(); }

void OwnRoutes::ThrowIfFailed(Operation operation) {
  absl::Status failure = group_.failure();
  if (failure.ok() && ipc_wanted_) failure = engine_->failure();
  if (!failure.ok()) ThrowIfGroupError(Annotate(NameOf(operation), failure));
}

bool OwnRoutes::AllApart(c10::Device device) {
  return !as_gloo_ && Checked(engine_->directory().AllApart(device.index()));
}

bool OwnRoutes::Apart(c10::Device device, int peer) {
  return !as_gloo_ && Checked(engine_->directory().Apart(device.index(), peer));
}

// Loading the kernel may wait for all of the GPU's work, such as a receive that is never matched.
void OwnRoutes::Prepare(c10::Device device) {
  if (engine_->may_have_ipc() && !Capturing(device))
    ThrowIfGroupError(engine_->Open(device.index()));
}

Route OwnRoutes::Choose(const GpuCall& call, bool apart, bool coalescing) {
  Prepare(call.device);
  const GpuLinks links = {.nccl = apart, .ipc = engine_->may_have_ipc()};
  return ChooseRoute(links, links.ipc ? FactsOf(call, coalescing) : GpuCallFacts{call.operation});
}

bool OwnRoutes::ConnectIpc() {
  ThrowIfGroupError(engine_->ConnectIpc());
  return engine_->may_have_ipc();
}

// DDP's next bucket would otherwise make the backward pass wait for all earlier ones. Other calls
// may allocate, which must happen on the caller's stream.
WorkPtr OwnRoutes::AfterIpc(const GpuCall& call, bool coalescing,
                            absl::FunctionRef<WorkPtr()> forward) {
  if (!ipc_wanted_) return forward();
  c10::OptionalStreamGuard guard;
  if (call.type == c10d::OpType::ALLREDUCE && call.asynchronous && !coalescing &&
      !Capturing(call.device) && !Read(last_ipc_).Query()) {
    MoveToSideStream(call.device, guard);
  }
  FollowIpc(call.device);
  return forward();
}

void OwnRoutes::FollowIpc(c10::Device device) {
  if (!ipc_wanted_ || Capturing(device)) return;
  ThrowIfGroupError(CurrentTorchStream(device).Wait(Read(last_ipc_), Deadline::Never()));
}

WorkPtr OwnRoutes::RunOnIpc(const GpuCall& call, Batch batch) {
  // As with NCCL, an asynchronous call holds the caller's stream back only in Work.wait.
  c10::OptionalStreamGuard guard;
  if (call.asynchronous) MoveToSideStream(call.device, guard);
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
          sparse = call.type == c10d::OpType::_ALLREDUCE_SPARSE,
          ready = CurrentTorchStream(call.device).Record()](ProcessGroup::Runner run, Batch batch) {
    const c10::StreamGuard guard(SideStream(device));
    const Stream side = CurrentTorchStream(device);
    SHOAL_RETURN_IF_ERROR(side.Wait(ready, Deadline::Never()));
    Event end;
    if (sparse) SHOAL_RETURN_IF_ERROR(group.engine().AwaitEvent(ready, group.timeout()));
    // A sparse call makes its own copies on the host, as only they tell how large its data is.
    SHOAL_RETURN_IF_ERROR(sparse ? batch(run) : RunOnEngine(*engine, run, batch, side, end));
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
