#include "backend/torch/backward_pass.h"

#include <torch/csrc/autograd/engine.h>

#include "backend/torch/errors.h"

namespace shoal::torch_adapter {

void WaitAtEndOfBackwardPass(const Work& work) {
  if (work.done() || torch::autograd::get_current_graph_task_id() < 0) return;
  torch::autograd::Engine::get_default_engine().queue_callback([work] {
    if (!work.Wait().ok()) RethrowInterrupt();
  });
}

}  // namespace shoal::torch_adapter
