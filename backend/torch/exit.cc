#include "backend/torch/exit.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <vector>

#include "backend/cuda/call_watcher.h"
#include "backend/torch/errors.h"
#include "base/callbacks.h"
#include "base/fork.h"

namespace shoal::torch_adapter {
namespace {

namespace py = pybind11;

// How long a process that is exiting waits for its peers.
constexpr Duration kExitGrace = std::chrono::seconds(2);

struct OpenGroups {
  std::mutex mutex;
  std::vector<std::weak_ptr<ProcessGroup>> groups;
};

// In this process, or in one that it was forked from.
constinit std::atomic<bool> ever_joined{false};

// A callback may compute for as long as it likes, as a thread that is no daemon may.
void FinishCallbacks() {
  LimitWaitsOfCallbacks(kExitGrace);
  DrainCallbacks(/*stop=*/true).IgnoreError();  // Ctrl-C ends the wait, and the exit goes on.
}

void LeaveAllGroups() {
  CallWatcher::CloseAll();
  const Deadline deadline = Deadline::After(kExitGrace);
  auto& open = PerProcess<OpenGroups>();
  const std::lock_guard lock(open.mutex);
  for (const auto& entry : open.groups) {
    if (const std::shared_ptr<ProcessGroup> group = entry.lock()) {
      group->Shutdown(deadline.Remaining());
    }
  }
}

// `atexit` releases its handlers' arguments once all handlers have run, so this comes after those
// that were registered before Shoal's. A program that runs or clears the handlers by hand, as
// `multiprocessing` does in a forked child, still has Python frames, and is not exiting yet.
void AfterExitHandlers() {
  if (PyEval_GetFrame() != nullptr || !ever_joined) return;
  const py::gil_scoped_release unlocked;
  FinishCallbacks();
  ParkThreadsThatOutlivePython();
}

}  // namespace

void InstallExitHooks() {
  py::module_::import("atexit").attr("register")(py::cpp_function([](const py::capsule&) {}),
                                                 py::capsule(AfterExitHandlers));
  Py_AtExit(LeaveAllGroups);
}

void NoteJoin() { ever_joined = true; }

void LeaveAtExit(const std::shared_ptr<ProcessGroup>& group) {
  auto& open = PerProcess<OpenGroups>();
  const std::lock_guard lock(open.mutex);
  std::erase_if(open.groups, [](const auto& other) { return other.expired(); });
  open.groups.push_back(group);
}

void FinishAtExit() {
  FinishCallbacks();
  ParkThreadsThatGetErrors();
  LeaveAllGroups();
}

}  // namespace shoal::torch_adapter
