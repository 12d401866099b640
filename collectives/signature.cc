#include "collectives/signature.h"

#include <cstring>
#include <string>
#include <vector>

#include "base/status.h"

namespace shoal {

uint64_t Signature::BalanceOf(const Call& call) {
  const Collective& collective = call.collective();
  uint64_t balance = 0;
  const int rank = call.rank();
  if (!call.traits().uniform()) {
    for (int peer = 0; peer < call.size(); ++peer) {
      if (peer == rank) continue;
      balance += call.InputFor(peer).size() * WeightOfPair(rank, peer) -
                 call.OutputFrom(peer).size() * WeightOfPair(peer, rank);
    }
  }
  if (collective.context != 0) {
    // As if passed around a ring of the ranks.
    const int next = (rank + 1) % call.size();
    balance += collective.context * (WeightOfPair(rank, rank) - WeightOfPair(next, next));
  }
  return balance;
}

absl::Status ExplainDisagreement(const Call& call, const RankNames& names,
                                 absl::FunctionRef<absl::Status(const Collective&)> run) {
  constexpr size_t kLongest = 1024;
  std::string own = call.Describe();
  own.resize(kLongest);
  std::string all(kLongest * call.size(), 0);
  Collective gather = AllGather(own, all);
  gather.timeout = call.timeout();
  SHOAL_RETURN_IF_ERROR(run(gather));

  std::vector<RankReport> reports;
  for (int rank = 0; rank < call.size(); ++rank) {
    const char* const text = &all[rank * kLongest];
    reports.push_back({rank, std::string(text, strnlen(text, kLongest))});
  }
  return Disagreement(names, "", reports, kMakeTheSameCalls).ToStatus();
}

}  // namespace shoal
