#include "backend/torch/own_routes.h"

#include <algorithm>
#include <utility>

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

// From what is the same on all ranks that make the same call.
bool SuitsIpc(const GpuCall& call) {
  using c10d::OpType;
  const bool one = call.type == OpType::ALLREDUCE || call.type == OpType::_ALLGATHER_BASE;
  const auto even = [&](const at::Tensor& part) { return part.numel() == call.outputs[0].numel(); };
  if (!one && call.type != OpType::ALLGATHER) return false;
  if (call.outputs.empty() || !std::ranges::all_of(call.outputs, even)) return false;
  return cuda_ipc::Suits(call.operation, DTypeOf(call.outputs[0].scalar_type()), call.op,
                         call.bytes());
}

// A call that is on the GPU's queue. As with NCCL, waiting for it holds back the current stream.
class QueuedWork final : public c10d::Work {
 public:
  // The current stream must be waiting for `end`.
  QueuedWork(int rank, const GpuCall& call, Event end)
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

bool Capturing(c10::Device device) {
  int capturing = 0;
  ThrowIfGroupError(SHOAL_CUDA(*Checked(cuda::Gpu::Get(device.index())), cuStreamIsCapturing,
                               CurrentTorchStream(device).cuda_handle(), &capturing));
  return capturing != 0;
}

OwnRoutes::OwnRoutes(ProcessGroup& group, std::vector<int> global_ranks,
                     c10::intrusive_ptr<c10d::Store> store, bool has_nccl, Forwarded& forwarded)
    : group_(group),
      global_ranks_(std::move(global_ranks)),
      has_nccl_(has_nccl),
      forwarded_(forwarded),
      ipc_wanted_(Settings::OfThisProcess()->cuda_ipc),
      store_(std::move(store)) {}

OwnRoutes::~OwnRoutes() = default;

void OwnRoutes::ThrowIfFailed(Operation operation) {
  absl::Status failure = group_.failure();
  if (const std::shared_ptr<CudaEngine> ipc = failure.ok() ? Read(ipc_) : nullptr) {
    failure = ipc->failure();
    if (!failure.ok()) group_.context().Abort(failure).IgnoreError();
  }
  ThrowIfGroupError(Annotate(NameOf(operation), failure));
}

bool OwnRoutes::AllApart(c10::Device device) { return Checked(Directory(device)->AllApart()); }

bool OwnRoutes::Apart(c10::Device device, int peer) {
  return Checked(Directory(device)->Apart(peer));
}

std::optional<WorkPtr> OwnRoutes::TryRun(const GpuCall& call, std::optional<Batch> batch,
                                         bool coalescing) {
  // Before the IPC route waits for all ranks, one of which may be waiting to send to this one.
  Directory(call.device);
  if (const std::shared_ptr<CudaEngine> ipc = coalescing ? nullptr : IpcFor(call)) {
    return RunOnIpc(*ipc, call, batch.value());
  }
  FollowIpc(call.device);
  return std::nullopt;
}

void OwnRoutes::Publish(const GpuCall& call) {
  const std::lock_guard lock(mutex_);
  traffic_.Count(call.operation, Route::kNccl, call.bytes());
}

std::shared_ptr<GpuDirectory> OwnRoutes::Directory(c10::Device device) {
  std::unique_lock lock(mutex_);
  if (directory_ == nullptr && store_) {
    directory_ =
        std::make_shared<GpuDirectory>(std::make_unique<StoreFromTorch>(store_), group_.context());
  }
  std::shared_ptr<GpuDirectory> directory = directory_;
  lock.unlock();
  ThrowIfGroupError(directory ? directory->Publish(device.index(), has_nccl_) : group_.failure());
  return directory;
}

void OwnRoutes::FollowIpc(c10::Device device) {
  if (!ipc_wanted_ || Capturing(device)) return;
  ThrowIfGroupError(CurrentTorchStream(device).Wait(Read(last_ipc_), Deadline::Never()));
}

std::shared_ptr<CudaEngine> OwnRoutes::IpcFor(const GpuCall& call) {
  // A graph would replay the kernel with the same call number.
  if (!ipc_wanted_ || !SuitsIpc(call) || Capturing(call.device)) return nullptr;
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

WorkPtr OwnRoutes::RunOnIpc(CudaEngine& ipc, const GpuCall& call, Batch batch) {
  // It follows the calls that were staged, and those that went to NCCL.
  ThrowIfGroupError(group_.RunBatch([](ProcessGroup::Runner) { return absl::OkStatus(); }));
  forwarded_.Follow(call.device);
  const Stream stream = CurrentTorchStream(call.device);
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
  const std::lock_guard lock(mutex_);
  traffic_.Count(call.operation, Route::kCudaIpc, call.bytes());
  last_ipc_ = stream.Record();
  return c10::make_intrusive<QueuedWork>(group_.rank(), call, std::move(end));
}

void OwnRoutes::SetTimeout(std::chrono::milliseconds timeout) {
  if (const std::shared_ptr<CudaEngine> ipc = Read(ipc_)) {
    ipc->host().SetTimeout(ToDuration(timeout));
  }
}

bool OwnRoutes::failed() {
  const std::shared_ptr<CudaEngine> ipc = Read(ipc_);
  return ipc != nullptr && !ipc->failure().ok();
}

void OwnRoutes::Abort() {
  if (const std::shared_ptr<CudaEngine> ipc = Read(ipc_)) ipc->host().Abort();
}

void OwnRoutes::Shutdown() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<CudaEngine> ipc = std::move(ipc_);
  const auto store = std::move(store_);
  const auto directory = std::move(directory_);
  lock.unlock();
  if (ipc != nullptr) ipc->Synchronize().IgnoreError();
}

}  // namespace shoal::torch_adapter
