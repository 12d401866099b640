#ifndef SHOAL_STREAM_CUDA_QUEUE_H_
#define SHOAL_STREAM_CUDA_QUEUE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "stream/work_queue.h"

namespace shoal {

// A new non-blocking CUDA stream. Destroying the queue does not wait for its work.
absl::StatusOr<std::shared_ptr<WorkQueue>> MakeCudaQueue(int gpu, int priority);

// The one queue for a CUDA stream that exists already. If the GPU can't be used, all its calls
// fail.
std::shared_ptr<WorkQueue> FindCudaQueue(int gpu, CUstream_st* handle);

}  // namespace shoal

#endif  // SHOAL_STREAM_CUDA_QUEUE_H_
