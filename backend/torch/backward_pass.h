#ifndef SHOAL_BACKEND_TORCH_BACKWARD_PASS_H_
#define SHOAL_BACKEND_TORCH_BACKWARD_PASS_H_

#include "backend/work.h"

namespace shoal::torch_adapter {

bool InBackwardPass();

// If the caller is inside a backward pass, makes that pass wait for `work` at its end. It then
// raises an interrupt, and with `raise` any other error too.
//
// DDP waits there for its buckets' futures, but that wait is deaf to Ctrl-C, and autograd turns the
// error that it throws into a plain DistBackendError. This wait comes first.
void WaitAtEndOfBackwardPass(const Work& work, bool raise);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_BACKWARD_PASS_H_
