#ifndef SHOAL_COLLECTIVES_NCCL_NCCL_COMMUNICATOR_H_
#define SHOAL_COLLECTIVES_NCCL_NCCL_COMMUNICATOR_H_

#include <memory>

#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/communicator.h"
#include "collectives/device_communicator.h"
#include "collectives/group/group_context.h"
#include "stream/stream.h"

namespace shoal::nccl {

// Whether NCCL has the call's reduction.
bool CanReduce(const Call& call);

// Whether an input and an output overlap anywhere but in this rank's own part, which NCCL forbids.
bool Tangled(const Call& call);

// Makes Shoal's calls as NCCL's, on `stream`. All ranks must connect together, each with a GPU of
// its own. `group` must outlive the result.
absl::StatusOr<std::unique_ptr<DeviceCommunicator>> Connect(GroupContext& group, Communicator& host,
                                                            const Stream& stream);

}  // namespace shoal::nccl

#endif  // SHOAL_COLLECTIVES_NCCL_NCCL_COMMUNICATOR_H_
