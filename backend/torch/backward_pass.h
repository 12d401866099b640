#ifndef SHOAL_BACKEND_TORCH_BACKWARD_PASS_H_
#define SHOAL_BACKEND_TORCH_BACKWARD_PASS_H_

#include <functional>

#include "backend/work.h"

namespace shoal::torch_adapter {

bool InBackwardPass();

// If the caller is inside a backward pass, makes that pass wait for `work` at its end. It then
// raises an interrupt, and with `raise` any other error too.
//
// DDP waits there for its buckets' futures, but that wait is deaf to Ctrl-C, and autograd turns the
// error that it throws into a plain DistBackendError. This wait comes first.
void WaitAtEndOfBackwardPass(const Work& work, bool raise);

// Makes the backward pass that the caller is in run `callback` at its end, ahead of DDP's wait.
void AtEndOfBackwardPass(std::function<void()> callback);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_BACKWARD_PASS_H_
