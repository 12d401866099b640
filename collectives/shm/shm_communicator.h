#ifndef SHOAL_COLLECTIVES_SHM_SHM_COMMUNICATOR_H_
#define SHOAL_COLLECTIVES_SHM_SHM_COMMUNICATOR_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "collectives/communicator.h"
#include "collectives/group/group_context.h"
#include "collectives/shm/tuning.h"

namespace shoal {

// The communicator for this machine's ranks, which its calls number from 0. It must not be used
// once this rank has left the group. For `check`, see Lockstep.
std::unique_ptr<Communicator> MakeShmCommunicator(GroupContext& context, const shm::Tuning& tuning,
                                                  std::function<absl::Status()> check = nullptr);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_SHM_SHM_COMMUNICATOR_H_
