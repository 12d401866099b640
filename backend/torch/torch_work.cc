#include "backend/torch/torch_work.h"

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <iterator>
#include <mutex>
#include <utility>

#include "backend/torch/backward_pass.h"
#include "backend/torch/errors.h"
#include "backend/torch/timeouts.h"

namespace shoal::torch_adapter {

void AttachedCallbacks::Add(const std::shared_ptr<Completion>& returned) {
  if (wider_) wider_->Add(returned);
  const std::lock_guard lock(mutex_);
  std::erase_if(callbacks_, [](const auto& other) { return other->done(); });
  callbacks_.push_back(returned);
}

bool AttachedCallbacks::HaveReturned() {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(callbacks_, &Completion::done);
}

void AttachedCallbacks::Wait(Deadline deadline) {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Completion>> callbacks = callbacks_;
  lock.unlock();
  for (const std::shared_ptr<Completion>& callback : callbacks) {
    if (!CallbacksStopped() && !callback->Await(deadline).ok()) RethrowInterrupt();
  }
}

HostWork::HostWork(std::shared_ptr<const WorkOrigin> origin, c10d::OpType type, const char* title,
                   const std::optional<std::vector<at::Tensor>>& inputs)
    : Work(origin->rank, type, title, inputs),
      origin_(std::move(origin)),
      callbacks_(
          std::make_shared<AttachedCallbacks>(is_message() ? nullptr : origin_->of_collectives)) {}

bool HostWork::is_message() const { return c10d::isP2POp(retrieveOpType()); }

// In a backward pass, C++ asks for a future only as DDP's reducer or one of its built-in hooks.
FuturePtr HostWork::getFuture() {
  return GetFutureFor(InBackwardPass() ? Caller::kDdpReducer : Caller::kOrdinary);
}

void HostWork::WaitForCallbacks(Deadline deadline) {
  // A callback could be waiting for itself, or for one that is queued behind it.
  if (!InCallback() && !origin_->stamp.inherited()) callbacks_->Wait(deadline);
}

WorkPtr TorchWork::Start(std::shared_ptr<const WorkOrigin> origin, c10d::OpType type,
                         const char* title, HeldTensors tensors, Starter start) {
  auto work =
      c10::make_intrusive<TorchWork>(std::move(origin), type, title, std::move(tensors), start);
  const std::optional<DenseTensor>& message = work->call_->tensors.message;
  if (work->recordFunctionEndCallback_ || (message && message->is_copy())) {
    work->work_.ReleaseWhenDone([work] { work->Settle(); });
  }
  return work;
}

TorchWork::TorchWork(std::shared_ptr<const WorkOrigin> origin, c10d::OpType type, const char* title,
                     HeldTensors tensors, Starter start)
    : HostWork(std::move(origin), type, title,
               at::hasCallbacks()
                   ? std::optional(tensors.inputs.empty() ? tensors.result : tensors.inputs)
                   : std::nullopt),
      call_(StartedCall::Start(std::move(tensors), type == c10d::OpType::SEND, start)) {}

TorchWork::~TorchWork() {
  if (!IsDoneUnasked()) work_.ReleaseWhenDone([call = call_] {});
}

// For when the program has not asked, and so may not need a receive's message.
bool TorchWork::IsDoneUnasked() const { return call_->is_send ? work_.done() : work_.seen_done(); }

bool TorchWork::isCompleted() {
  if (!CallHasEnded()) return false;
  if (MustCompleteFutureHere()) CompleteFuture();
  return !HeldUpByCallbacks();
}

// On Gloo, a Work is complete only when `wait` would return at once.
bool HostWork::HeldUpByCallbacks() const {
  return origin()->as_gloo && !MustCompleteFutureHere() && !callbacks()->HaveReturned();
}

// The thread that would complete the future may be this one, or may be gone.
bool HostWork::MustCompleteFutureHere() const {
  return InCallback() || origin()->stamp.inherited() || CallbacksStopped();
}

bool TorchWork::CallHasEnded() {
  if (!work_.done()) return false;
  Settle();
  CompleteResult();
  return true;
}

std::exception_ptr TorchWork::exception() const {
  return work_.done() ? GroupException(work_.Wait()) : nullptr;
}

int TorchWork::sourceRank() const {
  TORCH_CHECK(work_.source() != kAnySource, "shoal: only a finished receive has a source");
  return work_.source();
}

std::vector<at::Tensor> TorchWork::result() {
  TORCH_CHECK(CallHasEnded(), "shoal: the work is not complete. Call wait() before result()");
  ThrowIfGroupError(work_.Wait());
  return call_->tensors.result;
}

bool TorchWork::wait(std::chrono::milliseconds timeout) {
  const std::optional<Duration> limit = TimeoutIfSet(timeout);
  const Deadline deadline = limit ? Deadline::After(*limit) : Deadline::Never();
  const absl::Status status = work_.Wait(limit.value_or(kForever));
  if (CallHasEnded()) {
    WaitForCall();
    synchronize();
    WaitForCallbacks(deadline);
  }
  ThrowIfGroupError(status);
  return true;
}

void TorchWork::WaitForCall() {
  const bool ok = work_.Wait().ok();
  if (MustCompleteFutureHere()) CompleteFuture();
  if (!ok) RethrowInterrupt();
}

FuturePtr TorchWork::GetFutureFor(Caller caller) {
  const bool for_hook = caller == Caller::kDdpHook && !is_message();
  const bool for_reducer = caller == Caller::kDdpReducer && !is_message();
  if (for_hook || for_reducer) WaitAtEndOfBackwardPass(work_, /*raise=*/for_reducer);
  // Here the future's callbacks must run at once: a reserved callback's position ends with it.
  if ((InReservedCallback() && !is_message()) || CallbacksStopped()) WaitForCall();
  auto completed = std::make_shared<Completion>();
  {
    const std::lock_guard lock(mutex_);
    if (future_) return future_;
    future_ = MakeFuture(call_->tensors.result);
  }
  if (work_.done()) {
    CompleteFuture();
    return future_;
  }
  // For callbacks that are attached by way of `torch.futures.collect_all`, or in C++.
  const std::shared_ptr<ProcessGroup> group = for_hook ? origin()->group.lock() : nullptr;
  callbacks()->Add(completed);
  work_.OnDone([self = Self(), completed,
                reservation = group ? ReserveForCallback(*group, caller)
                                    : nullptr](const absl::Status&) mutable {
    RunReserved(std::exchange(reservation, nullptr), [&] { self->CompleteFuture(); });
    completed->Finish(absl::OkStatus());
  });
  return future_;
}

FuturePtr TorchWork::getFutureResult() {
  {
    const std::lock_guard lock(mutex_);
    if (result_) return result_;
    result_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  }
  if (IsDoneUnasked()) {
    CallHasEnded();
  } else if (!is_message()) {
    work_.ReleaseWhenDone([self = Self()] { self->CallHasEnded(); });
  }
  return result_;
}

// Once the work is done.
void TorchWork::CompleteResult() {
  if (const std::lock_guard lock(mutex_); !result_ || std::exchange(result_claimed_, true)) return;
  const absl::Status status = work_.Wait();
  const c10d::WorkResult result = status.ok()                        ? c10d::WorkResult::SUCCESS
                                  : absl::IsDeadlineExceeded(status) ? c10d::WorkResult::TIMEOUT
                                                                     : c10d::WorkResult::COMM_ERROR;
  result_->markCompleted(c10::IValue(static_cast<uint8_t>(result)));
}

c10::intrusive_ptr<TorchWork> TorchWork::Self() {
  return c10::intrusive_ptr<TorchWork>::unsafe_reclaim_from_nonowning(this);
}

// Once the work is done. A second caller waits for the first.
void TorchWork::Settle() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(completed_, true)) return;
  call_->WriteBack();
  if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
}

// Once the work is done. Runs the future's callbacks, unless another thread has begun to.
void TorchWork::CompleteFuture() {
  Settle();
  CompleteResult();
  std::unique_lock lock(mutex_);
  if (!future_) return;
  const bool first = !std::exchange(future_claimed_, true);
  lock.unlock();
  if (!first) return future_->wait();  // Ends before the callbacks begin.
  if (std::exception_ptr error = exception()) return future_->setError(std::move(error));
  c10::OptionalDeviceGuard guard;  // Or this thread would make a context on GPU 0.
  if (!future_->devices().empty()) guard.reset_device(future_->devices().front());
  future_->markCompleted(c10::IValue(call_->tensors.result));
}

WorkPtr JoinedWork::Of(std::shared_ptr<const WorkOrigin> origin, std::vector<WorkPtr> works) {
  std::erase(works, nullptr);
  if (works.size() == 1) return works[0];
  return c10::make_intrusive<JoinedWork>(std::move(origin), std::move(works));
}

JoinedWork::JoinedWork(std::shared_ptr<const WorkOrigin> origin, std::vector<WorkPtr> works)
    : HostWork(std::move(origin), c10d::OpType::COALESCED), works_(std::move(works)) {}

bool JoinedWork::isCompleted() {
  return std::ranges::all_of(works_, [](const WorkPtr& work) { return work->isCompleted(); }) &&
         !HeldUpByCallbacks();
}

std::exception_ptr JoinedWork::exception() const {
  for (const WorkPtr& work : works_) {
    if (std::exception_ptr error = work->exception()) return error;
  }
  return nullptr;
}

std::vector<at::Tensor> JoinedWork::result() {
  std::vector<at::Tensor> tensors;
  for (const WorkPtr& work : works_) std::ranges::copy(work->result(), std::back_inserter(tensors));
  return tensors;
}

bool JoinedWork::wait(std::chrono::milliseconds timeout) {
  for (const WorkPtr& work : works_) work->wait(timeout);
  synchronize();
  WaitForCallbacks(Deadline::After(TimeoutIfSet(timeout).value_or(kForever)));
  return true;
}

void JoinedWork::WaitForCall() {
  for (const WorkPtr& work : works_) {
    if (auto* on_host = dynamic_cast<HostWork*>(work.get())) on_host->WaitForCall();
  }
}

FuturePtr JoinedWork::GetFutureFor(Caller caller) {
  c10::List<FuturePtr> futures(c10::FutureType::create(c10::ListType::ofTensors()));
  for (const WorkPtr& work : works_) {
    auto* on_host = dynamic_cast<HostWork*>(work.get());
    futures.push_back(on_host != nullptr ? on_host->GetFutureFor(caller) : work->getFuture());
  }
  std::vector<c10::Device> devices;
  for (const FuturePtr future : futures) {
    std::ranges::copy(future->devices(), std::back_inserter(devices));
  }
  auto joined = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  c10::collectAll(futures)->addCallback(
      [self = c10::intrusive_ptr<JoinedWork>::unsafe_reclaim_from_nonowning(this), futures,
       joined](c10::ivalue::Future& all) {
        if (all.hasError()) return joined->setError(all.exception_ptr());
        std::vector<at::Tensor> tensors;
        c10::OptionalDeviceGuard guard;  // Or this thread would make a context on GPU 0.
        try {
          if (!joined->devices().empty()) guard.reset_device(joined->devices().front());
          // The current streams wait for each, and `joined` takes its events from them.
          for (const FuturePtr future : futures) {
            future->wait();
            // Not `result()`, which crashes on the older NCCL backend's Work for a batch.
            const c10::IValue value = future->value();
            if (!value.isTensorList()) continue;
            std::ranges::copy(value.toTensorVector(), std::back_inserter(tensors));
          }
        } catch (const std::exception&) {
          return joined->setError(std::current_exception());
        }
        joined->markCompleted(c10::IValue(tensors));
      });
  return joined;
}

FuturePtr MakeFuture(at::TensorList tensors) {
  std::vector<c10::Device> devices;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cuda()) devices.push_back(tensor.device());
  }
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
}

}  // namespace shoal::torch_adapter
