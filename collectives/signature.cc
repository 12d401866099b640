#include "collectives/signature.h"

#include "absl/strings/str_cat.h"

namespace shoal {
namespace {

// Odd, so that one wrong size can never cancel out.
uint64_t Weight(uint64_t giver, uint64_t taker) { return MixBits((giver + 1) << 32 | taker) | 1; }

}  // namespace

uint64_t Signature::BalanceOf(const Call& call) {
  const Collective& collective = call.collective();
  uint64_t balance = 0;
  const int rank = call.rank();
  if (!call.traits().uniform()) {
    for (int peer = 0; peer < call.size(); ++peer) {
      if (peer == rank) continue;
      balance += call.InputFor(peer).size() * Weight(rank, peer) -
                 call.OutputFrom(peer).size() * Weight(peer, rank);
    }
  }
  if (collective.context != 0) {
    // As if passed around a ring of the ranks.
    const int next = (rank + 1) % call.size();
    balance += collective.context * (Weight(rank, rank) - Weight(next, next));
  }
  return balance;
}

absl::Status DisagreementError(const RankNames& names, absl::Span<const std::string> descriptions) {
  return absl::FailedPreconditionError(
      absl::StrCat("the ranks disagree:", names.Attribute(descriptions),
                   "\nEvery rank must make the same calls, in the same order, with matching "
                   "arguments"));
}

}  // namespace shoal
