#include "backend/torch/backward_pass.h"

#include <torch/csrc/autograd/engine.h>

#include "backend/torch/errors.h"

namespace shoal::torch_adapter {

bool InBackwardPass() { return torch::autograd::get_current_graph_task_id() >= 0; }

void AtEndOfBackwardPass(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

void WaitAtEndOfBackwardPass(const Work& work, bool raise) {
  if (!InBackwardPass() || (work.done() && work.Wait().ok())) return;
  AtEndOfBackwardPass([work, raise] {
    const absl::Status status = work.Wait();
    RethrowInterrupt();
    if (raise) RaiseIfGroupError(status);
  });
}

}  // namespace shoal::torch_adapter
