#include "rendezvous/machines.h"

#include <map>

#include "base/status.h"
#include "base/wire.h"
#include "ipc/endpoint.h"

namespace shoal {
namespace {

// The lowest rank that this one reaches, and why that is not rank 0.
absl::StatusOr<std::string> FindFirstNeighbour(const Rendezvous& rendezvous) {
  std::string why_apart;
  int32_t first = 0;
  for (; first < rendezvous.rank(); ++first) {
    absl::Status status = ipc::Probe(rendezvous.address(first));
    if (status.ok()) break;
    if (!absl::IsNotFound(status) && !absl::IsPermissionDenied(status)) return status;
    if (first > 0) continue;
    why_apart = absl::IsNotFound(status)
                    ? "it is on another machine or in another network namespace"
                    : "it runs as another user";
  }
  return Encode(first, why_apart);
}

}  // namespace

absl::StatusOr<std::vector<Machine>> FindMachines(Rendezvous& rendezvous) {
  SHOAL_ASSIGN_OR_RETURN(const std::vector<std::string> answers,
                         rendezvous.AllGather(FindFirstNeighbour(rendezvous)));
  std::vector<Machine> machines;
  std::map<int32_t, size_t> by_first_rank;
  for (int rank = 0; rank < rendezvous.size(); ++rank) {
    int32_t first = 0;
    std::string why_apart;
    if (!Decode(answers[rank], first, why_apart)) {
      return absl::DataLossError(rendezvous.names()[rank] + " wrote a damaged message");
    }
    if (const auto known = by_first_rank.find(first); known != by_first_rank.end()) {
      machines[known->second].ranks.push_back(rank);
    } else {
      by_first_rank[rank] = machines.size();
      machines.push_back({{rank}, why_apart});
    }
  }
  return machines;
}

}  // namespace shoal
