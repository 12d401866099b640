// How ranks find out on the host, before anything is queued, that they are making the same call.
// NCCL would hang or give garbage if they were not. A disagreement fails the group.

#ifndef SHOAL_BACKEND_CUDA_AGREEMENT_H_
#define SHOAL_BACKEND_CUDA_AGREEMENT_H_

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "backend/process_group.h"
#include "collectives/call.h"
#include "collectives/message.h"
#include "collectives/nccl/calls.h"

namespace shoal {

// The result is the worst fit that any rank finds.
absl::StatusOr<nccl::Fit> Agree(ProcessGroup& host, const Call& call);

absl::Status Agree(ProcessGroup& host, absl::Span<const Message> sends,
                   absl::Span<const Message> receives);

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_AGREEMENT_H_
