#include "backend/cuda/cuda_engine.h"

#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "allocator/allocator.h"
#include "backend/cuda/agreement.h"
#include "backend/cuda/staging.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/group/group_context.h"

namespace shoal {
namespace {

constexpr Duration kDestructorGrace = std::chrono::seconds(2);

// The same on all ranks, since each sees every part of an all_gather.
bool SuitsIpc(const Call& call, nccl::Fit fit) {
  const Collective& c = call.collective();
  if (fit == nccl::Fit::kNone) return false;
  for (int rank = 0; rank < call.size(); ++rank) {
    if (call.OutputFrom(rank).size() != call.longest()) return false;
  }
  return cuda_ipc::Suits(c.operation, call.dtype(), c.reduction.op, call.longest());
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaEngine>> CudaEngine::Create(Store& store, int rank, int size,
                                                               int gpu, const GroupOptions& options,
                                                               GpuRoutes::Wanted wanted) {
  SHOAL_ASSIGN_OR_RETURN(std::unique_ptr<ProcessGroup> host,
                         ProcessGroup::Create(store, rank, size, options));
  SHOAL_ASSIGN_OR_RETURN(GpuRoutes routes, GpuRoutes::Connect(store, *host, gpu, wanted));
  std::unique_ptr<CudaEngine> engine(new CudaEngine(std::move(host), std::move(routes)));
  SHOAL_RETURN_IF_ERROR(engine->watchdog_->Start());
  return engine;
}

CudaEngine::CudaEngine(std::unique_ptr<ProcessGroup> host, GpuRoutes routes)
    : host_(std::move(host)),
      routes_(std::move(routes)),
      watchdog_(std::make_shared<Watchdog>(host_->context(), routes_)),
      everyone_(host_->size()) {
  std::iota(everyone_.begin(), everyone_.end(), 0);
}

CudaEngine::~CudaEngine() {
  const Event end = stream().Record();
  if (!end.Synchronize(Deadline::After(kDestructorGrace)).ok()) {
    host_->Abort("left the group with work still pending");
  }
  if (!failure().ok() && routes_.nccl != nullptr) routes_.nccl->Abort();
  end.Synchronize(Deadline::After(kDestructorGrace)).IgnoreError();
  watchdog_->Stop();
  // A kernel that is still behind the caller's own work must find its code and its memory.
  if (!end.Query()) std::ignore = routes_.ipc.release();
}

absl::StatusOr<Event> CudaEngine::Start(const Collective& collective) {
  const std::lock_guard lock(mutex_);
  const Call call(collective, host_->rank(), host_->size(),
                  collective.timeout.value_or(host_->timeout()));
  const char* const name = call.traits().name;
  SHOAL_RETURN_IF_ERROR(Annotate(name, failure()));
  const absl::StatusOr<nccl::Fit> fit = Agree(*host_, call);
  if (!fit.ok()) return Annotate(name, fit.status());

  for (const Parts* parts : {&collective.input, &collective.output}) {
    for (const Buffer& buffer : parts->buffers()) RecordStream(buffer.data, stream());
  }
  const absl::StatusOr<Route> route = Queue(call, *fit);
  if (!route.ok()) return Fail(name, route.status());
  traffic_.Count(collective.operation, *route, call.passed_bytes());
  return watchdog_->Watch(name, everyone_, call.timeout());
}

absl::StatusOr<Route> CudaEngine::Queue(const Call& call, nccl::Fit fit) {
  SHOAL_RETURN_IF_ERROR(FollowCaller(call.timeout()));
  if (has_ipc() && SuitsIpc(call, fit)) {
    SHOAL_RETURN_IF_ERROR(routes_.ipc->Launch(call));
    return Route::kCudaIpc;
  }
  if (routes_.nccl == nullptr || fit == nccl::Fit::kNone) {
    SHOAL_RETURN_IF_ERROR(RunStaged(*host_, call, stream()));
    return Route::kStaged;
  }
  const auto check = [&, since = Clock::now()] { return Check(everyone_, since, call.timeout()); };
  SHOAL_RETURN_IF_ERROR(nccl::Queue(*routes_.nccl, call, fit, stream(), check));
  return Route::kNccl;
}

absl::Status CudaEngine::Run(const Collective& collective) {
  SHOAL_ASSIGN_OR_RETURN(const Event end, Start(collective));
  return CurrentStream(stream().gpu()).Wait(end, Deadline::After(host_->timeout()));
}

absl::StatusOr<Event> CudaEngine::Exchange(absl::Span<const Message> sends,
                                           absl::Span<const Message> receives) {
  constexpr const char* kName = "exchange";
  const std::lock_guard lock(mutex_);
  std::vector<int> peers;
  for (const absl::Span<const Message> messages : {sends, receives}) {
    for (const auto& [buffer, peer] : messages) {
      if (peer < 0 || peer >= host_->size()) {
        return absl::InvalidArgumentError(
            absl::StrCat(kName, ": a group of ", host_->size(), " has no rank ", peer));
      }
      SHOAL_RETURN_IF_ERROR(Annotate(kName, CheckBuffer(buffer)));
      RecordStream(buffer.data, stream());
      peers.push_back(peer);
    }
  }
  const Duration timeout = host_->timeout();
  absl::Status status = failure();
  if (status.ok()) status = Agree(*host_, sends, receives);
  if (status.ok()) status = FollowCaller(timeout);
  if (status.ok()) {
    const auto check = [&, since = Clock::now()] { return Check(peers, since, timeout); };
    status = routes_.nccl ? nccl::Queue(*routes_.nccl, sends, receives, stream(), check)
                          : RunStaged(*host_, sends, receives, stream());
  }
  if (!status.ok()) return Fail(kName, status);
  const Route route = routes_.nccl ? Route::kNccl : Route::kStaged;
  for (const Message& send : sends) traffic_.Count(Operation::kSend, route, send.buffer.bytes());
  for (const Message& receive : receives) {
    traffic_.Count(Operation::kReceive, route, receive.buffer.bytes());
  }
  return watchdog_->Watch(kName, std::move(peers), timeout);
}

absl::Status CudaEngine::Synchronize() {
  const Event end = stream().Record();
  while (true) {
    absl::Status status = end.Synchronize(Deadline::After(kWatchInterval));
    if (!status.ok() && !absl::IsDeadlineExceeded(status)) return Fail("synchronize", status);
    if (absl::Status failed = failure(); !failed.ok()) {
      end.Synchronize(Deadline::After(kDestructorGrace)).IgnoreError();  // Until aborted.
      return failed;
    }
    if (status.ok()) return status;
  }
}

absl::Status CudaEngine::FollowCaller(Duration timeout) {
  return stream().Wait(CurrentStream(stream().gpu()).Record(), Deadline::After(timeout));
}

// NCCL connects to a peer when a call first needs it.
absl::Status CudaEngine::Check(absl::Span<const int> peers, Clock::time_point since,
                               Duration timeout) {
  SHOAL_RETURN_IF_ERROR(failure());
  const Duration waited = Clock::now() - since;
  if (waited > timeout) return absl::DeadlineExceededError("timed out while NCCL connected");
  if (waited > std::chrono::seconds(1)) {  // Sooner, a peer may just have finished first.
    for (const int peer : peers) {
      SHOAL_RETURN_IF_ERROR(host_->context().CheckPresence(peer));
    }
  }
  return CheckInterrupt();
}

// Peers have agreed to the call, and would wait for it.
absl::Status CudaEngine::Fail(absl::string_view name, const absl::Status& cause) {
  host_->context().Abort(cause).IgnoreError();
  return Annotate(name, absl::IsCancelled(cause) ? cause : failure());
}

}  // namespace shoal
