#ifndef SHOAL_BACKEND_TORCH_INTRA_OP_THREADS_H_
#define SHOAL_BACKEND_TORCH_INTRA_OP_THREADS_H_

#include "collectives/executor.h"

namespace shoal::torch_adapter {

// The threads that torch's own operators use, as many as `torch.get_num_threads()` says.
Executor& IntraOpThreads();

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_INTRA_OP_THREADS_H_
