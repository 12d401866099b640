#ifndef SHOAL_BACKEND_TORCH_BACKWARD_PASS_H_
#define SHOAL_BACKEND_TORCH_BACKWARD_PASS_H_

#include "backend/work.h"

namespace shoal::torch_adapter {

// If the caller is inside a backward pass, makes that pass wait for `work` at its end.
//
// DDP waits there for its buckets' futures, and a wait on a future is deaf to Ctrl-C. This wait
// comes first, and is not. It leaves every other error to the future.
void WaitAtEndOfBackwardPass(const Work& work);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_BACKWARD_PASS_H_
