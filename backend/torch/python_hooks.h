#ifndef SHOAL_BACKEND_TORCH_PYTHON_HOOKS_H_
#define SHOAL_BACKEND_TORCH_PYTHON_HOOKS_H_

#include "backend/work.h"

namespace shoal::torch_adapter {

// Waits for `work`, without the GIL, if the caller is Python code inside a backward pass.
//
// A DDP hook such as PowerSGD issues more collectives from its future's callbacks. On another
// thread those would race the next bucket's hook, and ranks would issue them in different orders.
// The callbacks of a complete future run on the hook's own thread, as they do under NCCL.
void WaitIfInPythonHook(const Work& work);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_PYTHON_HOOKS_H_
