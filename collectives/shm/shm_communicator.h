#ifndef SHOAL_COLLECTIVES_SHM_SHM_COMMUNICATOR_H_
#define SHOAL_COLLECTIVES_SHM_SHM_COMMUNICATOR_H_

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/communicator.h"
#include "collectives/shm/tuning.h"
#include "rendezvous/rendezvous.h"

namespace shoal {

// The communicator for ranks that share a machine. All ranks of `rendezvous` must call this, each
// with the `members` of its own machine (ascending); its ranks are positions in `members`. Ends in
// a barrier among them. `tuning` is for tests, in which small steps let small buffers pipeline.
absl::StatusOr<std::unique_ptr<Communicator>> CreateShmCommunicator(
    Rendezvous& rendezvous, absl::Span<const int> members,
    std::optional<shm::Tuning> tuning = std::nullopt);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_SHM_SHM_COMMUNICATOR_H_
