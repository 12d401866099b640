#ifndef SHOAL_BACKEND_ROUTING_H_
#define SHOAL_BACKEND_ROUTING_H_

#include <memory>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/token.h"
#include "collectives/communicator.h"
#include "collectives/gloo/network.h"
#include "rendezvous/rank_names.h"
#include "rendezvous/store.h"

namespace shoal {

struct Joined {
  std::unique_ptr<Communicator> communicator;
  Token run;  // See Rendezvous::run.
  bool on_one_machine = false;
};

// Meets the other ranks, and builds the communicator that suits where they are. The one place
// where that is decided, and from what all ranks have seen alike. `network` may be null.
absl::StatusOr<Joined> Connect(Store& store, int rank, const RankNames& names, Duration timeout,
                               NetworkFactory network);

}  // namespace shoal

#endif  // SHOAL_BACKEND_ROUTING_H_
