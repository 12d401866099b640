#include "backend/torch/torch_work.h"

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "backend/torch/backward_pass.h"
#include "backend/torch/errors.h"
#include "backend/torch/python_hooks.h"

namespace shoal::torch_adapter {
namespace {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// No thread but the caller's is involved unless one is needed: for a future, for the profiler, to
// write a received copy back, or to release the tensors of a Work that was dropped early.
class TorchWork final : public c10d::Work {
 public:
  TorchWork(int rank, c10d::OpType type, const char* title, HeldTensors tensors,
            absl::FunctionRef<shoal::Work(const HeldTensors&)> start)
      : Work(rank, type, title,
             at::hasCallbacks()
                 ? std::optional(tensors.inputs.empty() ? tensors.outputs : tensors.inputs)
                 : std::nullopt),
        tensors_(std::make_shared<HeldTensors>(std::move(tensors))),
        work_(start(*tensors_)) {}

  ~TorchWork() override {
    if (!work_.done()) work_.ReleaseWhenDone([tensors = std::move(tensors_)] {});
  }

  void SettleWhenDoneIfNeeded() {
    const bool needed =
        recordFunctionEndCallback_ || (tensors_->message && tensors_->message->is_copy());
    if (needed) work_.ReleaseWhenDone([self = Self()] { self->Settle(); });
  }

  bool isCompleted() override {
    if (!work_.done()) return false;
    Settle();
    return true;
  }

  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    return work_.done() ? GroupException(work_.Wait()) : nullptr;
  }

  int sourceRank() const override {
    TORCH_CHECK(work_.source() != kAnySource, "shoal: only a finished receive has a source");
    return work_.source();
  }

  std::vector<at::Tensor> result() override {
    TORCH_CHECK(isCompleted(), "shoal: the work is not complete. Call wait() before result()");
    ThrowIfGroupError(work_.Wait());
    return tensors_->outputs;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const absl::Status status = work_.Wait(timeout > kNoTimeout ? ToDuration(timeout) : kForever);
    if (isCompleted()) {
      CompleteFuture();
      synchronize();
    }
    ThrowIfGroupError(status);
    return true;
  }

  FuturePtr getFuture() override {
    if (!tensors_->message) {
      WaitIfInPythonHook(work_);
      WaitAtEndOfBackwardPass(work_);
    }
    {
      const std::lock_guard lock(mutex_);
      if (future_) return future_;
      future_ = MakeFuture(tensors_->outputs);
    }
    if (work_.done()) {
      CompleteFuture();
    } else {
      work_.OnDone([self = Self()](const absl::Status&) { self->CompleteFuture(); });
    }
    return future_;
  }

 private:
  c10::intrusive_ptr<TorchWork> Self() {
    return c10::intrusive_ptr<TorchWork>::unsafe_reclaim_from_nonowning(this);
  }

  // Once the work is done. A second caller waits for the first.
  void Settle() {
    const std::lock_guard lock(mutex_);
    if (std::exchange(completed_, true)) return;
    if (tensors_->message && work_.Wait().ok()) tensors_->message->WriteBack();
    if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
  }

  // Once the work is done. Runs the future's callbacks, unless another thread has begun to.
  void CompleteFuture() {
    Settle();
    std::unique_lock lock(mutex_);
    if (!future_) return;
    const bool first = !std::exchange(future_claimed_, true);
    lock.unlock();
    if (!first) return future_->wait();  // Ends before the callbacks begin.
    if (std::exception_ptr error = exception()) return future_->setError(std::move(error));
    c10::OptionalDeviceGuard guard;  // Or this thread would make a context on GPU 0.
    if (!future_->devices().empty()) guard.reset_device(future_->devices().front());
    future_->markCompleted(c10::IValue(tensors_->outputs));
  }

  std::shared_ptr<HeldTensors> tensors_;
  const shoal::Work work_;
  FuturePtr future_;
  bool future_claimed_ = false;
};

class JoinedWork final : public c10d::Work {
 public:
  JoinedWork(int rank, std::vector<WorkPtr> works)
      : Work(rank, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool isCompleted() override {
    return std::ranges::all_of(works_, [](const WorkPtr& work) { return work->isCompleted(); });
  }

  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    for (const WorkPtr& work : works_) {
      if (std::exception_ptr error = work->exception()) return error;
    }
    return nullptr;
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> tensors;
    for (const WorkPtr& work : works_)
      std::ranges::copy(work->result(), std::back_inserter(tensors));
    return tensors;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    for (const WorkPtr& work : works_) work->wait(timeout);
    synchronize();
    return true;
  }

  FuturePtr getFuture() override {
    c10::List<FuturePtr> futures(c10::FutureType::create(c10::ListType::ofTensors()));
    for (const WorkPtr& work : works_) futures.push_back(work->getFuture());
    return c10::collectAll(futures)->then(
        [self = c10::intrusive_ptr<JoinedWork>::unsafe_reclaim_from_nonowning(this)](
            c10::ivalue::Future&) { return c10::IValue(self->result()); },
        c10::ListType::ofTensors());
  }

 private:
  const std::vector<WorkPtr> works_;
};

}  // namespace

FuturePtr MakeFuture(at::TensorList tensors) {
  std::vector<c10::Device> devices;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cuda()) devices.push_back(tensor.device());
  }
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
}

WorkPtr StartWork(int rank, c10d::OpType type, const char* title, HeldTensors tensors,
                  absl::FunctionRef<Work(const HeldTensors&)> start) {
  auto work = c10::make_intrusive<TorchWork>(rank, type, title, std::move(tensors), start);
  work->SettleWhenDoneIfNeeded();
  return work;
}

WorkPtr JoinWorks(int rank, std::vector<WorkPtr> works) {
  std::erase(works, nullptr);
  if (works.size() == 1) return works[0];
  return c10::make_intrusive<JoinedWork>(rank, std::move(works));
}

}  // namespace shoal::torch_adapter
