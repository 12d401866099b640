#ifndef SHOAL_COLLECTIVES_CUDA_IPC_SELF_CHECK_H_
#define SHOAL_COLLECTIVES_CUDA_IPC_SELF_CHECK_H_

#include "absl/status/status.h"
#include "collectives/cuda_ipc/launcher.h"
#include "stream/stream.h"

namespace shoal::cuda_ipc {

// Runs each algorithm on known values, and compares. A driver may claim that two GPUs can reach
// each other's memory where a virtual machine or a switch drops the writes. All ranks must call
// it, with the launcher's stream. No kernel is running when it returns.
absl::Status SelfCheck(Launcher& launcher, int rank, int size, const Stream& stream);

}  // namespace shoal::cuda_ipc

#endif  // SHOAL_COLLECTIVES_CUDA_IPC_SELF_CHECK_H_
