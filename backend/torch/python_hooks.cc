#include "backend/torch/python_hooks.h"

#include <c10/macros/Export.h>
#include <pybind11/pybind11.h>

#include "backend/torch/errors.h"

namespace torch::autograd {
// From graph_task.h, which brings all of ATen with it.
TORCH_API int get_current_graph_task_id();
}  // namespace torch::autograd

namespace shoal::torch_adapter {

void WaitIfInPythonHook(const Work& work) {
  if (torch::autograd::get_current_graph_task_id() < 0 || PyGILState_Check() == 0) return;
  const pybind11::gil_scoped_release unlocked;
  if (!work.Wait().ok()) RethrowInterrupt();  // Any other error goes into the future.
}

}  // namespace shoal::torch_adapter
