#include "rendezvous/machines.h"

#include <map>

#include "base/status.h"
#include "base/wire.h"
#include "ipc/endpoint.h"

namespace shoal {
namespace {

// The lowest rank that this one reaches, and whether rank 0 runs as another user.
absl::StatusOr<std::string> FindFirstNeighbour(const Rendezvous& rendezvous) {
  uint8_t other_user = 0;
  int32_t first = 0;
  for (; first < rendezvous.rank(); ++first) {
    absl::Status status = ipc::Probe(rendezvous.address(first));
    if (status.ok()) break;
    if (!absl::IsNotFound(status) && !absl::IsPermissionDenied(status)) return status;
    if (first == 0) other_user = absl::IsPermissionDenied(status);
  }
  return Encode(first, other_user);
}

}  // namespace

absl::StatusOr<std::vector<Machine>> FindMachines(Rendezvous& rendezvous) {
  SHOAL_ASSIGN_OR_RETURN(const std::vector<std::string> answers,
                         rendezvous.AllGather(FindFirstNeighbour(rendezvous)));
  std::vector<Machine> machines;
  std::map<int32_t, size_t> by_first_rank;
  for (int rank = 0; rank < rendezvous.size(); ++rank) {
    int32_t first = 0;
    uint8_t other_user = 0;
    if (!Decode(answers[rank], first, other_user)) {
      return absl::DataLossError(rendezvous.names()[rank] + " wrote a damaged message");
    }
    if (const auto known = by_first_rank.find(first); known != by_first_rank.end()) {
      machines[known->second].ranks.push_back(rank);
    } else {
      by_first_rank[rank] = machines.size();
      machines.push_back({{rank}, other_user != 0});
    }
  }
  return machines;
}

}  // namespace shoal
