// Calls on device memory, made on copies of it in host memory. Each runs after the work that
// `stream` has, and returns when its outputs are back on the GPU.

#ifndef SHOAL_BACKEND_CUDA_STAGING_H_
#define SHOAL_BACKEND_CUDA_STAGING_H_

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "backend/process_group.h"
#include "collectives/call.h"
#include "collectives/message.h"
#include "stream/stream.h"

namespace shoal {

absl::Status RunStaged(ProcessGroup& host, const Call& call, const Stream& stream);

absl::Status RunStaged(ProcessGroup& host, absl::Span<const Message> sends,
                       absl::Span<const Message> receives, const Stream& stream);

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_STAGING_H_
