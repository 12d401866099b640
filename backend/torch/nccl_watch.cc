#include "backend/torch/nccl_watch.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "backend/engine.h"
#include "backend/torch/cuda_streams.h"
#include "backend/torch/errors.h"
#include "backend/torch/operands.h"
#include "backend/torch/own_routes.h"
#include "base/interrupt.h"
#include "base/poll.h"
#include "base/settings.h"
#include "base/thread.h"

namespace shoal::torch_adapter {
namespace {

// The dump of the flight recorder can need the GIL, which a thread that waits for the GPU may hold.
constexpr Duration kLongestDump = std::chrono::seconds(1);

// One of torch's settings for NCCL, which also go by their names without the prefix.
std::string TorchSetting(const std::string& name) {
  const char* value = std::getenv(("TORCH_" + name).c_str());
  if (value == nullptr) value = std::getenv(name.c_str());
  return value == nullptr ? "" : absl::AsciiStrToLower(value);
}

// `list` is room for the result's.
PartSizes SizesOfParts(at::TensorList tensors, bool per_rank, at::IntArrayRef rows, int size,
                       std::vector<uint64_t>& list) {
  if (tensors.empty()) return {};
  const uint64_t first = BytesIn(tensors[0]);
  if (!per_rank) return {first};
  if (tensors.size() == 1 && rows.empty()) return {first / size};
  if (rows.empty()) {
    list.reserve(tensors.size());
    for (const at::Tensor& part : tensors) list.push_back(BytesIn(part));
  } else {
    const uint64_t row = first == 0 || tensors[0].dim() == 0 ? first : first / tensors[0].size(0);
    list.reserve(rows.size());
    for (const int64_t count : rows) list.push_back(count * row);
  }
  return {.list = list};
}

// Runs `task` on a thread that nobody joins. The flag is set when that has ended, however it does.
std::shared_ptr<std::atomic<bool>> RunAside(std::function<void()> task) {
  auto ended = std::make_shared<std::atomic<bool>>(false);
  absl::StatusOr<std::thread> thread =
      StartThread("shoal-watcher", [ended, task = std::move(task)]() mutable {
        try {
          std::exchange(task, nullptr)();
        } catch (const std::exception& error) {
          SayOnce(error.what());
        }
        ended->store(true);
      });
  thread.ok() ? thread->detach() : ended->store(true);
  return ended;
}

// Set once `stream` has run what it has now. A thread of its own finds that out, since CUDA may
// block any call on a stream whose queue is full.
std::shared_ptr<const std::atomic<bool>> WhenIdle(const c10::Stream& stream) {
  const auto idle = RunAside([stream] {
    if (!Capturing(stream)) FromTorch(stream).Record().Synchronize(Deadline::Never()).IgnoreError();
  });
  PollUntil(Deadline::After(kWatchInterval), [&] { return idle->load(); }).IgnoreError();
  return idle;
}

}  // namespace

// What torch's watchdog says of a call is exact, but comes late. The caller's stream tells sooner,
// but only together with all that the program has queued on it since.
class NcclWatch::Progression {
 public:
  Progression(NcclWatch& watch, LastCall call) : watch_(watch), call_(std::move(call)) {}

  Progress Look() {
    if (call_.outcomes.empty()) {
      if (Idle()) return Progress::kFinished;
      if (!drained_) drained_ = watch_.WaitForPendingWorks();
      return drained_ && *drained_ ? Progress::kFinished : Progress::kRunning;
    }
    for (const FuturePtr& outcome : call_.outcomes) {
      if (!outcome->completed()) return Idle() ? Progress::kUnknown : Progress::kLikelyRunning;
      const bool succeeded =
          !outcome->hasError() &&
          outcome->value().toInt() == static_cast<int>(c10d::WorkResult::SUCCESS);
      if (!succeeded) return Progress::kRunning;  // NCCL has noticed, but names nobody.
    }
    return Progress::kFinished;
  }

 private:
  bool Idle() {
    if (!idle_) idle_ = WhenIdle(*call_.stream);
    return *idle_;
  }

  NcclWatch& watch_;
  const LastCall call_;
  std::shared_ptr<const std::atomic<bool>> idle_;
  std::shared_ptr<const std::atomic<bool>> drained_;
};

CallWatcher& NcclWatch::Watcher(c10::Device device) {
  if (!started_.load(std::memory_order_acquire)) [[unlikely]] {
    std::call_once(starting_, [&] {
      const std::string blocking = TorchSetting("NCCL_BLOCKING_WAIT");
      const std::string handling = TorchSetting("NCCL_ASYNC_ERROR_HANDLING");
      blocking_wait_ = blocking == "1" || blocking.starts_with('y') || blocking.starts_with('t');
      ends_process_ &= !blocking_wait_ && handling != "0" && handling != "2";
      first_device_ = device;
      signer_.emplace(group_.rank(), group_.size());
      auto watcher = CallWatcher::Start(group_.context(), *this);
      if (!watcher.ok()) return group_.engine().Abort(watcher.status());
      watcher_ = *std::move(watcher);
      started_.store(true, std::memory_order_release);
    });
    if (!started_.load()) ThrowIfGroupError(group_.failure());
  }
  // Each GPU has a communicator, and an order of calls, of its own.
  if (device != first_device_) watcher_->StopComparing(/*replays=*/false);
  return *watcher_;
}

NcclWatch::Signatures NcclWatch::Sign(const GpuCall& call) const {
  using c10d::OpType;
  const OperationTraits& traits = TraitsOf(call.operation);
  const auto sign = [&](at::TensorList inputs, at::TensorList outputs) {
    const at::TensorList typed = inputs.empty() ? outputs : inputs;
    const DType dtype = typed.empty() ? DType::kBytes : DTypeOf(typed[0].scalar_type());
    std::vector<uint64_t> given;
    std::vector<uint64_t> taken;
    Signature signature = signer_->Sign(
        call.operation, dtype, call.op, call.root,
        SizesOfParts(inputs, traits.input_per_rank, call.rows.input, group_.size(), given),
        SizesOfParts(outputs, traits.output_per_rank, call.rows.output, group_.size(), taken));
    if (call.peer) signature.root = *call.peer;
    return signature;
  };
  if (call.type != OpType::ALLREDUCE_COALESCED && call.type != OpType::COALESCED) {
    return {sign(call.inputs, call.outputs)};
  }
  // NCCL gets one call for each, as if they had been made one by one.
  Signatures signatures;
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    signatures.push_back(sign(i < call.inputs.size() ? call.inputs.slice(i, 1) : at::TensorList(),
                              call.outputs.slice(i, 1)));
  }
  return signatures;
}

WorkPtr NcclWatch::Forward(const GpuCall& call, bool coalescing,
                           absl::FunctionRef<WorkPtr()> forward, HostWait host_wait) {
  CallWatcher& watcher = Watcher(call.device);
  const Signatures calls = Sign(call);
  const auto count = [&] {
    group_.engine().traffic().Count(call.operation, Route::kNccl, call.bytes());
  };
  if (coalescing) {
    if (host_wait) (*host_wait)();
    WorkPtr work = forward();
    const std::lock_guard lock(mutex_);
    count();
    coalesced_.insert(coalesced_.end(), calls.begin(), calls.end());
    coalescing_device_ = call.device;
    return work;
  }
  const c10::Stream stream = TorchCuda().getStream(call.device);
  const bool capturing = Capturing(stream);
  if (capturing) watcher.StopComparing(/*replays=*/true);
  CallWatcher::Issue issue(watcher, calls, /*batched=*/false);
  if (host_wait) issue.WaitOnHost(*host_wait);
  WorkPtr work = forward();
  issue.Succeeded();
  const std::lock_guard lock(mutex_);
  count();
  if (!capturing) Note(calls, {&work, 1}, stream);
  return work;
}

std::vector<WorkPtr> NcclWatch::EndCoalescing(absl::FunctionRef<std::vector<WorkPtr>()> end) {
  std::unique_lock lock(mutex_);
  const Signatures calls = std::exchange(coalesced_, {});
  const std::optional<c10::Device> device = std::exchange(coalescing_device_, std::nullopt);
  lock.unlock();
  if (!device) return end();
  const c10::Stream stream = TorchCuda().getStream(*device);
  const bool capturing = Capturing(stream);
  if (capturing) watcher_->StopComparing(/*replays=*/true);
  CallWatcher::Issue issue(*watcher_, calls, /*batched=*/true);
  std::vector<WorkPtr> works = end();
  issue.Succeeded();
  const std::lock_guard noting(mutex_);
  if (!capturing) Note(calls, works, stream);
  return works;
}

WorkPtr NcclWatch::RunOnIpc(const GpuCall& call, absl::FunctionRef<WorkPtr()> run) {
  CallWatcher& watcher = Watcher(call.device);
  Signatures calls = Sign(call);
  calls[0].flags |= CallSigner::kOnIpcKernel;
  CallWatcher::Issue issue(watcher, calls, /*batched=*/false);
  WorkPtr work = run();
  issue.Succeeded();
  return work;
}

// Needs the lock.
void NcclWatch::Note(absl::Span<const Signature> calls, absl::Span<const WorkPtr> works,
                     c10::Stream stream) {
  LastCall last = {stream};
  for (const WorkPtr& work : works) {
    // With blocking waits there is no watchdog.
    if (work && !blocking_wait_) last.outcomes.push_back(work->getFutureResult());
  }
  for (const Signature& call : calls) {
    message_was_last_ = IsMessage(call.operation);
    (message_was_last_ ? last_messages_[call.root] : last_collective_) = last;
  }
}

// Only torch's older backend gives no Work, and it has no other way to say that such a call has
// ended.
std::shared_ptr<const std::atomic<bool>> NcclWatch::WaitForPendingWorks() {
  if (drained_ && !*drained_) return drained_;
  const BackendPtr backend = blocking_wait_ ? nullptr : nccl_.group();
  if (!backend) return nullptr;
  return drained_ = RunAside([backend] { backend->waitForPendingWorks(); });
}

ForwardedQueue::Probe NcclWatch::ProbeCalls(std::optional<int> peer, bool replays) {
  std::vector<Progression> calls;
  std::unique_lock lock(mutex_);
  const std::optional<c10::Stream> last_stream = last_collective_.stream;
  // A collective that gave no Work can't be told from later messages, which may not need `peer`.
  const bool masked = peer && last_collective_.outcomes.empty() && message_was_last_;
  if (last_stream && !masked) calls.emplace_back(*this, last_collective_);
  for (const auto& [other, message] : last_messages_) {
    if (!peer || other == *peer) calls.emplace_back(*this, message);
  }
  lock.unlock();
  // Nothing says where a graph is replayed. These are the likely streams.
  std::vector<std::shared_ptr<const std::atomic<bool>>> idle;
  if (replays) idle.push_back(WhenIdle(TorchCuda().getDefaultStream(*first_device_)));
  if (replays && last_stream) idle.push_back(WhenIdle(*last_stream));
  return [calls = std::move(calls), idle = std::move(idle)]() mutable {
    const bool all_idle = std::ranges::all_of(idle, [](const auto& flag) { return flag->load(); });
    Progress slowest = all_idle ? Progress::kFinished : Progress::kUnknown;
    for (Progression& call : calls) slowest = std::max(slowest, call.Look());
    return slowest;
  };
}

void NcclWatch::GiveUp(const absl::Status& cause) {
  if (!ends_process_) {
    try {
      nccl_.Abort();
    } catch (const std::exception& error) {
      SayOnce(error.what());
    }
    return;
  }
  SayOnce(
      "ending this process, so that it can't go on with the outputs of those calls. With "
      "TORCH_NCCL_ASYNC_ERROR_HANDLING=0, NCCL is aborted and the group's next call raises");
  CallWatcher::FailAllGroups(cause);
  const auto dumped = RunAside([this] { hooks_.Run(); });
  PollUntil(Deadline::After(kLongestDump), [&] { return dumped->load(); }).IgnoreError();
  _exit(1);
}

void NcclWatch::AwaitOutcome() {
  if (started_.load()) watcher_->AwaitOutcome();
}

void NcclWatch::Close(bool finished) {
  if (started_.load()) watcher_->Close(finished);
}

}  // namespace shoal::torch_adapter
