#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_HIERARCHICAL_COMMUNICATOR_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_HIERARCHICAL_COMMUNICATOR_H_

#include <memory>
#include <optional>

#include "collectives/communicator.h"
#include "collectives/gloo/network.h"
#include "collectives/group/group_context.h"
#include "collectives/hierarchical/tuning.h"
#include "collectives/shm/tuning.h"

namespace shoal {

// The communicator for ranks on several machines: shared memory within each, and `network` between
// them. It must not be used once this rank has left the group. `tuning` is for tests.
std::unique_ptr<Communicator> MakeHierarchicalCommunicator(
    GroupContext& context, std::shared_ptr<Network> network,
    std::optional<hierarchical::Tuning> tuning, const shm::Tuning& local_tuning);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_HIERARCHICAL_COMMUNICATOR_H_
