#ifndef SHOAL_COLLECTIVES_CUDA_IPC_SELF_CHECK_H_
#define SHOAL_COLLECTIVES_CUDA_IPC_SELF_CHECK_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/call.h"
#include "stream/stream.h"

namespace shoal::cuda_ipc {

// Runs each algorithm on known values, and compares. A driver may claim that two GPUs can reach
// each other's memory where a virtual machine or a switch drops the writes. All ranks must call
// it, with the stream on which `launch` queues a call. No kernel is running when it returns.
absl::Status SelfCheck(absl::FunctionRef<absl::Status(const Call&)> launch, int rank, int size,
                       const Stream& stream);

}  // namespace shoal::cuda_ipc

#endif  // SHOAL_COLLECTIVES_CUDA_IPC_SELF_CHECK_H_
