#include "backend/routing.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "collectives/shm/shm_communicator.h"
#include "rendezvous/machines.h"
#include "rendezvous/rendezvous.h"

namespace shoal {

absl::StatusOr<std::unique_ptr<Communicator>> Connect(Store& store, int rank,
                                                      const RankNames& names, Duration timeout) {
  SHOAL_ASSIGN_OR_RETURN(const std::unique_ptr<Rendezvous> rendezvous,
                         Rendezvous::Join(store, rank, names, /*settings=*/"", timeout));
  SHOAL_ASSIGN_OR_RETURN(const std::vector<Machine> machines, FindMachines(*rendezvous));
  if (machines.size() > 1) {
    return absl::UnimplementedError(
        absl::StrCat(names[machines[1].ranks[0]], " can't share memory with ", names[0], ": ",
                     machines[1].why_apart, ". Use Gloo for groups that span machines"));
  }
  return CreateShmCommunicator(*rendezvous, machines[0].ranks);
}

}  // namespace shoal
