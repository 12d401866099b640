#ifndef SHOAL_BACKEND_ROUTING_H_
#define SHOAL_BACKEND_ROUTING_H_

#include <memory>

#include "absl/status/statusor.h"
#include "backend/join_overrides.h"
#include "base/deadline.h"
#include "collectives/communicator.h"
#include "collectives/gloo/network.h"
#include "collectives/group/group_context.h"
#include "collectives/messages/progress_engine.h"
#include "rendezvous/rank_names.h"
#include "rendezvous/store.h"

namespace shoal {

// A rank's parts. Each uses those above it.
struct Joined {
  std::unique_ptr<GroupContext> context;
  std::unique_ptr<Communicator> communicator;
  std::unique_ptr<ProgressEngine> messages;
};

// Meets the other ranks, and builds what suits where they are, from what all have seen alike. Ends
// in a barrier, after which `store` is not used. `network` may be null.
absl::StatusOr<Joined> Connect(Store& store, int rank, const RankNames& names, Duration timeout,
                               NetworkFactory network, const JoinOverrides& overrides);

}  // namespace shoal

#endif  // SHOAL_BACKEND_ROUTING_H_
