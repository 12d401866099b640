#include "backend/torch/python_futures.h"

#include <ATen/ThreadLocalState.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "backend/torch/backward_pass.h"
#include "backend/torch/callback_order.h"
#include "backend/torch/errors.h"
#include "backend/torch/torch_work.h"
#include "base/interrupt.h"

namespace shoal::torch_adapter {
namespace {

namespace py = pybind11;
using torch::jit::PythonFutureWrapper;

// Needs the GIL.
Caller FindCaller() {
  if (InReservedCallback()) return Caller::kOrdinary;
  if (py::module_::import("shoal._ddp").attr("in_communication_hook")().cast<bool>()) {
    return Caller::kDdpHook;
  }
  return InBackwardPass() ? Caller::kBackwardPass : Caller::kOrdinary;
}

// Completes `to` as `from` has been, which runs the callbacks of `to`.
void PassOn(c10::ivalue::Future& from, c10::ivalue::Future& to) {
  if (from.hasError()) return to.setError(from.exception_ptr());
  c10::OptionalDeviceGuard guard;  // Or this thread would make a context on GPU 0.
  if (!from.devices().empty()) guard.reset_device(from.devices().front());
  from.wait();  // For this thread's CUDA streams.
  to.markCompleted(from.constValue(), from.storages());
}

// pybind11 can't bind a subclass of a class that has `shared_from_this` but no virtual function. A
// second such base hides the first from it.
struct HidesSharedFromThis : std::enable_shared_from_this<HidesSharedFromThis> {};

// What the futures of one Work share. It lets go of the Work, and so of its tensors, when the call
// ends: a derived future may be kept for much longer.
class FutureSource {
 public:
  explicit FutureSource(c10::intrusive_ptr<HostWork> work)
      : origin(work->origin()),
        callbacks(work->callbacks()),
        is_message(work->is_message()),
        work_(std::move(work)) {}

  void WaitForCall() {
    std::unique_lock lock(mutex_);
    const c10::intrusive_ptr<HostWork> work = work_;
    lock.unlock();
    if (work) work->WaitForCall();
  }

  void ReleaseWork() {
    std::unique_lock lock(mutex_);
    const c10::intrusive_ptr<HostWork> work = std::move(work_);
    lock.unlock();
  }

  bool CallbacksHaveNoThread() const { return origin->stamp.inherited() || CallbacksStopped(); }

  const std::shared_ptr<const WorkOrigin> origin;
  const std::shared_ptr<AttachedCallbacks> callbacks;
  const bool is_message;

 private:
  std::mutex mutex_;
  c10::intrusive_ptr<HostWork> work_;
};

// The callbacks that must run before a future is complete.
struct Dependencies {
  std::vector<CallbackQueue::Handle> callbacks;
  bool all_reserved = true;
};

// The future of a Work, or one that `then` has derived from it.
class OrderedFuture final : public PythonFutureWrapper, public HidesSharedFromThis {
 public:
  static std::shared_ptr<OrderedFuture> Make(FuturePtr future, std::shared_ptr<FutureSource> source,
                                             Dependencies dependencies = {}) {
    auto* made = new OrderedFuture(std::move(future), std::move(source), std::move(dependencies));
    const std::shared_ptr<PythonFutureWrapper> as_base(static_cast<PythonFutureWrapper*>(made),
                                                       [made](const void*) { delete made; });
    return {as_base, made};
  }

  // These need the GIL.
  static std::shared_ptr<OrderedFuture> Then(const py::object& self, const py::function& callback) {
    auto& future = self.cast<OrderedFuture&>();
    FuturePtr derived;
    Dependencies dependencies =
        future.Attach(self, callback, [&](PythonFutureWrapper& to, py::function function) {
          derived = to.then(std::move(function))->fut;
        });
    auto made = Make(std::move(derived), future.source_, std::move(dependencies));
    if (InBackwardPass() && !made->source_->is_message && FindCaller() == Caller::kDdpHook) {
      AtEndOfBackwardPass([made] { made->RaiseFailureOfGroup(); });
    }
    return made;
  }

  static void AddDoneCallback(const py::object& self, const py::function& callback) {
    self.cast<OrderedFuture&>().Attach(self, callback,
                                       [](PythonFutureWrapper& to, py::function function) {
                                         to.add_done_callback(std::move(function));
                                       });
  }

  // This must not hold it.
  py::object Wait() {
    consumed_.store(true);
    AwaitCompletion();
    return wait();
  }

 private:
  void AwaitCompletion() {
    if (fut->completed()) return;
    source_->WaitForCall();
    TORCH_CHECK(fut->completed() || !source_->CallbacksHaveNoThread(),
                "shoal: this future's callback can't run in a forked child or after the exit");
    for (const CallbackQueue::Handle& entry : dependencies_.callbacks) CallbackQueue::Adopt(entry);
    const auto completed = std::make_shared<Completion>();
    fut->addCallback([completed](c10::ivalue::Future&) { completed->Finish(absl::OkStatus()); });
    // A callback that was attached in C++ may hold that one up.
    while (!fut->completed()) {
      if (!completed->Await(Deadline::After(kWatchInterval)).ok()) RethrowInterrupt();
    }
  }

  // An error that passes through a hook's callback loses its type, and with it the ranks that a
  // program needs to shrink the group. A hook may also handle the error, and nothing is raised
  // then.
  void RaiseFailureOfGroup() {
    if (consumed_.load()) return;
    AwaitCompletion();
    const std::shared_ptr<ProcessGroup> group = source_->origin->group.lock();
    if (!group || !fut->hasError()) return;
    if (const absl::Status failure = group->failure(); Failure::Of(failure))
      RaiseIfGroupError(failure);
  }

  OrderedFuture(FuturePtr future, std::shared_ptr<FutureSource> source, Dependencies dependencies)
      : PythonFutureWrapper(std::move(future)),
        source_(std::move(source)),
        dependencies_(std::move(dependencies)) {}

  // Has `attach` put the callback on this future, if it may run at once, or else on another that is
  // completed when its turn has come. Returns what the callback's result then depends on.
  Dependencies Attach(const py::object& self, const py::function& callback,
                      absl::FunctionRef<void(PythonFutureWrapper&, py::function)> attach) {
    consumed_.store(true);
    // Torch would pass the callback another object than the one that it was attached to.
    const auto deferred = std::make_shared<bool>(false);
    py::function function = py::cpp_function([self, callback, deferred](py::handle) {
      const absl::Cleanup wind_up = [&] {
        if (*deferred) CallbackQueue::WindUp();
      };
      return callback(self);
    });
    Dependencies dependencies = fut->completed() ? Dependencies() : dependencies_;
    // A reservation would hold up the calls of an unreserved callback that this one waits for.
    const Caller caller =
        source_->is_message || !dependencies.all_reserved ? Caller::kOrdinary : FindCaller();
    const py::gil_scoped_release unlocked;
    const CallbackQueue& queue = caller == Caller::kOrdinary ? source_->origin->python_callbacks
                                                             : QueueOfReservedCallbacks();
    if (source_->CallbacksHaveNoThread() ||
        (fut->completed() && (source_->is_message || queue.IsIdle()))) {
      attach(*this, std::move(function));
      return {};
    }
    const absl::StatusOr<CallbackQueue::Handle> entry = queue.Register(
        source_->is_message ? CallbackQueue::Order::kAnyTime : CallbackQueue::Order::kAsRegistered);
    if (!entry.ok()) {
      // No thread can be started, so the callback runs on this one.
      source_->WaitForCall();
      fut->wait();
      attach(*this, std::move(function));
      return {};
    }

    *deferred = true;
    const FuturePtr turn = fut->createInstance(fut->elementType());
    attach(*std::make_shared<PythonFutureWrapper>(turn), std::move(function));
    const auto returned = std::make_shared<Completion>();
    source_->callbacks->Add(returned);
    const std::shared_ptr<ProcessGroup> group = source_->origin->group.lock();
    // With the caller's grad mode and the like, as when the callback runs at once.
    std::function<void()> run = [from = fut, turn, returned, state = at::ThreadLocalState(),
                                 reservation = group ? ReserveForCallback(*group, caller)
                                                     : nullptr]() mutable {
      const at::ThreadLocalStateGuard as_the_caller(state);
      RunReserved(std::exchange(reservation, nullptr), [&] { PassOn(*from, *turn); });
      returned->Finish(absl::OkStatus());
    };
    fut->addCallback([entry = *entry, run = std::move(run)](c10::ivalue::Future&) mutable {
      CallbackQueue::Post(entry, std::move(run));
    });
    dependencies.callbacks.push_back(*entry);
    dependencies.all_reserved = caller != Caller::kOrdinary;
    return dependencies;
  }

  const std::shared_ptr<FutureSource> source_;
  const Dependencies dependencies_;
  std::atomic<bool> consumed_{false};  // The program has waited for it, or attached a callback.
};

std::shared_ptr<OrderedFuture> GetFuture(c10::intrusive_ptr<HostWork> work) {
  const Caller caller = FindCaller();
  const py::gil_scoped_release unlocked;
  FuturePtr future = work->GetFutureFor(caller);
  const auto source = std::make_shared<FutureSource>(std::move(work));
  future->addCallback([source](c10::ivalue::Future&) { source->ReleaseWork(); });
  return OrderedFuture::Make(std::move(future), source);
}

template <typename WorkType>
void BindWork(py::module_& module, const char* name) {
  py::class_<WorkType, c10d::Work, c10::intrusive_ptr<WorkType>>(module, name)
      .def("get_future",
           [](c10::intrusive_ptr<WorkType> work) { return GetFuture(std::move(work)); });
}

}  // namespace

void BindWorksAndFutures(py::module_& module) {
  py::class_<OrderedFuture, PythonFutureWrapper, std::shared_ptr<OrderedFuture>>(module, "Future")
      .def("then", &OrderedFuture::Then)
      .def("add_done_callback", &OrderedFuture::AddDoneCallback)
      .def("wait", &OrderedFuture::Wait, py::call_guard<py::gil_scoped_release>());
  BindWork<TorchWork>(module, "Work");
  BindWork<JoinedWork>(module, "JoinedWork");
}

}  // namespace shoal::torch_adapter
