#include "collectives/signature.h"

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/failure.h"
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

  std::vector<std::string> descriptions;
  std::map<std::string, int> counts;
  for (size_t at = 0; at < all.size(); at += kLongest) {
    ++counts[descriptions.emplace_back(&all[at], strnlen(&all[at], kLongest))];
  }
  // The ranks at fault are those outside a majority that made the very same call.
  std::vector<int> odd;
  for (int rank = 0; rank < call.size(); ++rank) {
    if (counts.size() == 1 || 2 * counts[descriptions[rank]] <= call.size()) odd.push_back(rank);
  }
  return Failure{.kind = Failure::Kind::kDisagreement,
                 .ranks = names.Global(odd),
                 .text = absl::StrCat(
                     "the ranks disagree:", names.Attribute(descriptions),
                     "\nEvery rank must make the same calls, in the same order, with matching "
                     "arguments")}
      .ToStatus();
}

}  // namespace shoal
