#ifndef SHOAL_BACKEND_CUDA_CALL_COMPARISON_H_
#define SHOAL_BACKEND_CUDA_CALL_COMPARISON_H_

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/group/call_record.h"
#include "rendezvous/rank_names.h"

namespace shoal {

// For ForwardedCall::flags.
enum ForwardedFlag : uint8_t {
  kBatched = 1,     // It is one of several that are coalesced.
  kUncompared = 2,  // From here on, the rank's record does not show the order that its GPU runs.
  kClosing = 4,     // No call: the rank has made `number` of this kind, and makes no more.
  kEnded = 8,       // With kClosing: all of them have ended.
};

// Compares the calls that ranks have forwarded to NCCL. Rank 0 is given the collectives of all, and
// a message's receiver both of its sides. Each rank's calls must be added in order, but some may be
// missing: their running hashes still show a difference. For one thread at a time.
class CallComparison {
 public:
  // Once two ranks differ, the others have this long to be listed with their calls.
  static constexpr Duration kListingWait = std::chrono::milliseconds(200);

  // Who compares a call of `rank`'s.
  static int ComparerOf(int rank, const Signature& signature);

  // `names` must outlive this.
  CallComparison(const RankNames& names, int rank) : names_(names), rank_(rank) {}

  void Add(int rank, const ForwardedCall& call, Clock::time_point now);

  // OK, or the first disagreement. Its code is DataLoss, as NCCL may have run the calls.
  absl::Status Verdict(Clock::time_point now) const;

  // The oldest collective that only some ranks have made.
  struct Lag {
    uint64_t number;
    std::string call;
    std::vector<int> behind;
    Clock::time_point since;  // When the first rank was seen to have made it.
  };
  std::optional<Lag> FindLag() const;

 private:
  // One collective, as the ranks that have come to it have made it.
  struct Row {
    Clock::time_point begun;
    std::vector<std::pair<int, ForwardedCall>> calls;
    uint64_t balance = 0;
  };

  // Of the messages from one rank.
  struct Unmatched {
    std::deque<ForwardedCall> sends;
    std::deque<ForwardedCall> receives;
    bool compared = true;
  };

  void AddCollective(int rank, const ForwardedCall& call, Clock::time_point now);
  void AddMessage(int sender, const ForwardedCall& call);
  absl::Status Explain(uint64_t number, const Row& row) const;

  const RankNames& names_;
  const int rank_;
  std::map<uint64_t, Row> rows_;
  uint64_t first_uncompared_ = UINT64_MAX;
  std::optional<uint64_t> first_different_;
  Clock::time_point different_since_;
  std::map<int, Unmatched> messages_;
  absl::Status message_verdict_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_CALL_COMPARISON_H_
