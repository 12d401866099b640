#include "backend/cuda/cuda_engine.h"

#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "allocator/allocator.h"
#include "backend/cuda/agreement.h"
#include "backend/cuda/staging.h"
#include "backend/engine.h"
#include "base/interrupt.h"
#include "base/settings.h"
#include "base/status.h"
#include "collectives/group/group_context.h"
#include "collectives/nccl/nccl_communicator.h"

namespace shoal {
namespace {

constexpr Duration kDestructorGrace = std::chrono::seconds(2);

// Communication goes ahead of computation, since other ranks are waiting for it.
constexpr int kPriority = -1;

}  // namespace

class CudaEngine::OneCall final : public DeviceRunner {
 public:
  OneCall(CudaEngine& engine, const Stream& caller) : engine_(engine), caller_(caller) {}

  absl::StatusOr<Route> Run(const Call& call, Communicator& host) override {
    return engine_.Queue(call, host, caller_, end_);
  }

  const Event& end() const { return end_; }

 private:
  CudaEngine& engine_;
  const Stream& caller_;
  Event end_;
};

CudaEngine::CudaEngine(ProcessGroup& host, Store& store, GpuLinks wanted)
    : host_(host),
      host_peers_(wanted.host_peers),
      directory_(store, host.context(), wanted.nccl),
      watchdog_(std::make_shared<Watchdog>(host.context())),
      everyone_(host.size()),
      ipc_state_(wanted.ipc && host.context().topology().others().empty() ? IpcState::kUntried
                                                                          : IpcState::kAbsent) {
  std::iota(everyone_.begin(), everyone_.end(), 0);
}

CudaEngine::~CudaEngine() {
  const Event end = stream_.Record();
  if (!end.Synchronize(Deadline::After(kDestructorGrace)).ok()) {
    host_.Abort("left the group with work still pending");
  }
  watchdog_->Stop();
  end.Synchronize(Deadline::After(kDestructorGrace)).IgnoreError();
  // A kernel that is still behind the caller's own work must find its code and its memory.
  if (!end.Query()) std::ignore = ipc_.release();
}

absl::Status CudaEngine::Open(int gpu) {
  const auto open = [&] {
    SHOAL_ASSIGN_OR_RETURN(stream_, Stream::Cuda(gpu, kPriority));
    if (may_have_ipc())
      ipc_ = std::make_unique<cuda_ipc::IpcCommunicator>(host_.context(), stream_);
    return absl::OkStatus();
  };
  std::call_once(opening_, [&] {
    if (const absl::Status status = open(); !status.ok()) opened_ = Fail(status);
  });
  return opened_;
}

absl::Status CudaEngine::ConnectAll(int gpu) {
  SHOAL_RETURN_IF_ERROR(Open(gpu));
  SHOAL_ASSIGN_OR_RETURN(const bool apart, directory_.AllApart(gpu));
  directory_.Close();
  return host_.RunBatch([&](ProcessGroup::Runner) {
    Communicator& host = host_.engine().communicator();
    if (apart) {
      SHOAL_ASSIGN_OR_RETURN(nccl_, nccl::Connect(host_.context(), host, stream_));
      SHOAL_RETURN_IF_ERROR(watchdog_->Add(*nccl_));
    }
    SHOAL_RETURN_IF_ERROR(ConnectIpc(host));
    // The store's host may go as soon as it is through.
    const Collective barrier = Barrier();
    return host.Run(Call(barrier, host_.rank(), host_.size(), host_.timeout())).status();
  });
}

absl::Status CudaEngine::ConnectIpc() {
  if (ipc_state_.load() != IpcState::kUntried) return absl::OkStatus();
  return host_.RunBatch(
      [&](ProcessGroup::Runner) { return ConnectIpc(host_.engine().communicator()); });
}

absl::Status CudaEngine::ConnectIpc(Communicator& host) {
  if (ipc_state_.load() != IpcState::kUntried) return absl::OkStatus();
  SHOAL_ASSIGN_OR_RETURN(const std::string refusal, ipc_->Connect(host));
  if (refusal.empty()) {
    SHOAL_RETURN_IF_ERROR(watchdog_->Add(*ipc_));
  } else if (host_.rank() == 0) {
    SayOnce("a group does without SHOAL_CUDA_IPC, because of " + refusal);
  }
  ipc_state_.store(refusal.empty() ? IpcState::kConnected : IpcState::kAbsent);
  return absl::OkStatus();
}

absl::StatusOr<Event> CudaEngine::Start(ProcessGroup::Runner run, Collective collective,
                                        const Stream& caller) {
  OneCall call(*this, caller);
  collective.device_runner = &call;
  SHOAL_RETURN_IF_ERROR(run(collective));
  return call.end();
}

absl::StatusOr<Route> CudaEngine::Queue(const Call& call, Communicator& host, const Stream& caller,
                                        Event& end) {
  SHOAL_RETURN_IF_ERROR(failure());
  if (host_peers_) {
    const absl::Status status = StagedCommunicator(host_.engine(), caller).RunWhole(call, host);
    if (!status.ok()) return call.refusal().ok() ? Fail(status) : status;
    end = caller.Record();
    return Route::kStaged;
  }
  SHOAL_ASSIGN_OR_RETURN(const Consensus consensus, Agree(host_.context(), host, call));
  const auto choose = [&] {
    return ChooseRoute({.nccl = nccl_ != nullptr, .ipc = may_have_ipc()}, consensus.facts);
  };
  const auto queue = [&] {
    if (choose() == Route::kCudaIpc) SHOAL_RETURN_IF_ERROR(ConnectIpc(host));
    for (const Parts* parts : {&call.collective().input, &call.collective().output}) {
      for (const Buffer& buffer : parts->buffers()) RecordStream(buffer.data, stream_);
    }
    const std::lock_guard lock(mutex_);
    SHOAL_ASSIGN_OR_RETURN(end, QueueOn(choose(), caller, [&](DeviceCommunicator& route) {
                             return route.Queue(consensus.agreed, host);
                           }));
    end = watchdog_->Watch(std::move(end), call.traits().name, everyone_, call.timeout());
    return absl::OkStatus();
  };
  if (const absl::Status status = queue(); !status.ok()) return Fail(status);
  return choose();
}

absl::StatusOr<Event> CudaEngine::Exchange(absl::Span<const Message> sends,
                                           absl::Span<const Message> receives,
                                           const Stream& caller) {
  constexpr const char* kName = "exchange";
  std::vector<int> peers;
  for (const absl::Span<const Message> messages : {sends, receives}) {
    for (const auto& [buffer, peer] : messages) {
      if (peer < 0 || peer >= host_.size()) {
        return absl::InvalidArgumentError(
            absl::StrCat(kName, ": a group of ", host_.size(), " has no rank ", peer));
      }
      SHOAL_RETURN_IF_ERROR(Annotate(kName, CheckBuffer(buffer)));
      RecordStream(buffer.data, stream_);
      peers.push_back(peer);
    }
  }
  const Route route = ChooseRoute({.nccl = nccl_ != nullptr}, {Operation::kSend});
  const std::lock_guard lock(mutex_);
  absl::Status status = failure();
  if (status.ok()) status = Agree(host_.engine(), sends, receives);
  const auto exchange = [&](DeviceCommunicator& by) { return by.Exchange(sends, receives); };
  const absl::StatusOr<Event> end = status.ok() ? QueueOn(route, caller, exchange) : status;
  if (!end.ok()) return Annotate(kName, Fail(end.status()));
  if (route != Route::kStaged) {  // The host has counted those.
    TrafficCounter& traffic = host_.engine().traffic();
    for (const Message& send : sends) traffic.Count(Operation::kSend, route, send.buffer.bytes());
    for (const Message& receive : receives) {
      traffic.Count(Operation::kReceive, route, receive.buffer.bytes());
    }
  }
  return watchdog_->Watch(*end, kName, std::move(peers), host_.timeout());
}

absl::Status CudaEngine::Synchronize() {
  const Event end = stream_.Record();
  while (true) {
    absl::Status status = end.Synchronize(Deadline::After(kWatchInterval));
    if (!status.ok() && !absl::IsDeadlineExceeded(status)) {
      return Annotate("synchronize", Fail(status));
    }
    if (absl::Status failed = failure(); !failed.ok()) {
      end.Synchronize(Deadline::After(kDestructorGrace)).IgnoreError();  // Until aborted.
      return failed;
    }
    if (status.ok()) return status;
  }
}

absl::StatusOr<Event> CudaEngine::QueueOn(
    Route route, const Stream& caller, absl::FunctionRef<absl::Status(DeviceCommunicator&)> queue) {
  if (route == Route::kStaged) {  // It ends before it returns, and so can use any GPU's stream.
    SHOAL_RETURN_IF_ERROR(caller.Wait(stream_.Record(), Deadline::Never()));
    StagedCommunicator staged(host_.engine(), caller);
    SHOAL_RETURN_IF_ERROR(queue(staged));
    return caller.Record();
  }
  if (caller.gpu() != stream_.gpu()) {
    return absl::FailedPreconditionError(
        "with SHOAL_CUDA_IPC, a rank must use one GPU in each group");
  }
  SHOAL_RETURN_IF_ERROR(stream_.Wait(caller.Record(), Deadline::Never()));
  SHOAL_RETURN_IF_ERROR(queue(route == Route::kNccl ? *nccl_ : *ipc_));
  return stream_.Record();
}

// Peers have agreed to the call, and would wait for it.
absl::Status CudaEngine::Fail(const absl::Status& cause) {
  host_.engine().Abort(cause);
  return absl::IsCancelled(cause) ? cause : failure();
}

}  // namespace shoal
