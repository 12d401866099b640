#ifndef SHOAL_BACKEND_TORCH_TORCH_WORK_H_
#define SHOAL_BACKEND_TORCH_TORCH_WORK_H_

#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "backend/process_group.h"
#include "backend/torch/callback_order.h"
#include "backend/torch/flight_log.h"
#include "backend/torch/started_call.h"
#include "base/callbacks.h"
#include "base/completion.h"
#include "base/fork.h"

namespace shoal::torch_adapter {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// The callbacks of one Work's futures, which `Work.wait` waits for as it does on Gloo. Thread-safe.
class AttachedCallbacks {
 public:
  // What is added is added to `wider` too, if there is one.
  explicit AttachedCallbacks(std::shared_ptr<AttachedCallbacks> wider = nullptr)
      : wider_(std::move(wider)) {}

  void Add(const std::shared_ptr<Completion>& returned);
  bool HaveReturned();
  void Wait(Deadline deadline);

 private:
  const std::shared_ptr<AttachedCallbacks> wider_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Completion>> callbacks_;
};

// What the Works of one backend share. They may outlive it.
struct WorkOrigin {
  int rank;
  std::weak_ptr<ProcessGroup> group;
  bool as_gloo;
  // The group's own queue completes the futures. Callbacks that Python attaches to them run on this
  // one, so that a callback may wait for a later future.
  CallbackQueue python_callbacks;
  ProcessStamp stamp;
  // Those of all its collectives, for which Gloo's barrier waits.
  std::shared_ptr<AttachedCallbacks> of_collectives = std::make_shared<AttachedCallbacks>();
};

// A Work that Shoal carries out on the host. Thread-safe.
class HostWork : public c10d::Work {
 public:
  const std::shared_ptr<const WorkOrigin>& origin() const { return origin_; }
  const std::shared_ptr<AttachedCallbacks>& callbacks() const { return callbacks_; }
  bool is_message() const;

  // What C++ callers such as DDP's reducer get.
  FuturePtr getFuture() final;
  virtual FuturePtr GetFutureFor(Caller caller) = 0;

  // Waits for the call alone, and throws nothing but an interrupt.
  virtual void WaitForCall() = 0;

 protected:
  HostWork(std::shared_ptr<const WorkOrigin> origin, c10d::OpType type, const char* title = nullptr,
           const std::optional<std::vector<at::Tensor>>& inputs = std::nullopt);

  void WaitForCallbacks(Deadline deadline);
  bool MustCompleteFutureHere() const;
  bool HeldUpByCallbacks() const;

 private:
  const std::shared_ptr<const WorkOrigin> origin_;
  const std::shared_ptr<AttachedCallbacks> callbacks_;
};

// One collective, send or receive. No thread but the caller's is involved unless one is needed: for
// a future, for the profiler, to write a received copy back, or to release the tensors of a Work
// that was dropped early. The tensors are held until the end.
class TorchWork final : public HostWork {
 public:
  using Starter = StartedCall::Starter;

  // A Work for what `start` starts. `title` is its name in the profiler.
  static WorkPtr Start(std::shared_ptr<const WorkOrigin> origin, c10d::OpType type,
                       const char* title, HeldTensors tensors, Starter start);

  TorchWork(std::shared_ptr<const WorkOrigin> origin, c10d::OpType type, const char* title,
            HeldTensors tensors, Starter start);
  ~TorchWork() override;

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout) override;
  FuturePtr GetFutureFor(Caller caller) override;
  void WaitForCall() override;

  // A c10d::WorkResult, from which torch's flight recorder learns that the call has ended. As on
  // Gloo, a message's comes only when somebody finds that it has.
  FuturePtr getFutureResult() override;
#if SHOAL_TORCH_RECORDS_PLUGINS
  bool hasFutureResult() const override { return true; }
#endif

 private:
  c10::intrusive_ptr<TorchWork> Self();
  bool CallHasEnded();
  bool IsDoneUnasked() const;
  void Settle();
  void CompleteResult();
  void CompleteFuture();

  const std::shared_ptr<StartedCall> call_;
  const shoal::Work& work_ = call_->work;
  FuturePtr future_;
  bool future_claimed_ = false;
  FuturePtr result_;
  bool result_claimed_ = false;
};

// Ends when all of several Works have, which may be NCCL's.
class JoinedWork final : public HostWork {
 public:
  // Null Works have ended already.
  static WorkPtr Of(std::shared_ptr<const WorkOrigin> origin, std::vector<WorkPtr> works);

  JoinedWork(std::shared_ptr<const WorkOrigin> origin, std::vector<WorkPtr> works);

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout) override;
  FuturePtr GetFutureFor(Caller caller) override;
  void WaitForCall() override;

 private:
  const std::vector<WorkPtr> works_;
};

// A future for these tensors, which orders CUDA streams if they are on a GPU.
FuturePtr MakeFuture(at::TensorList tensors);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_TORCH_WORK_H_
