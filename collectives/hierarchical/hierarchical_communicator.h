#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_HIERARCHICAL_COMMUNICATOR_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_HIERARCHICAL_COMMUNICATOR_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/communicator.h"
#include "collectives/gloo/network.h"
#include "collectives/hierarchical/tuning.h"
#include "rendezvous/rendezvous.h"
#include "rendezvous/store.h"

namespace shoal {

// The communicator for ranks on several machines: shared memory within each, and a network from
// `connect` between them. All ranks of `rendezvous` must call this with the same `machines`, each a
// list of ranks (ascending). If every rank is alone, no memory is shared at all. Ends in a barrier,
// after which `store` is not used. `tuning` is for tests.
absl::StatusOr<std::unique_ptr<Communicator>> CreateHierarchicalCommunicator(
    Store& store, Rendezvous& rendezvous, std::vector<std::vector<int>> machines,
    NetworkFactory connect, std::optional<hierarchical::Tuning> tuning = std::nullopt);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_HIERARCHICAL_COMMUNICATOR_H_
