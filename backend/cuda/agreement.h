// How ranks find out on the host, before anything is queued, that they are making the same call.
// NCCL would hang or give garbage if they were not. A disagreement fails the group.

#ifndef SHOAL_BACKEND_CUDA_AGREEMENT_H_
#define SHOAL_BACKEND_CUDA_AGREEMENT_H_

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "backend/cuda/route_choice.h"
#include "backend/engine.h"
#include "collectives/call.h"
#include "collectives/communicator.h"
#include "collectives/device_communicator.h"
#include "collectives/group/group_context.h"
#include "collectives/message.h"

namespace shoal {

// What every rank knows once all have agreed.
struct Consensus {
  AgreedCall agreed;
  GpuCallFacts facts;
};

absl::StatusOr<Consensus> Agree(GroupContext& group, Communicator& host, const Call& call);

absl::Status Agree(Engine& host, absl::Span<const Message> sends,
                   absl::Span<const Message> receives);

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_AGREEMENT_H_
