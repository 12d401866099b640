// How the ranks of a new group meet through a store that may hold anything from earlier runs.
//
// Each rank writes its Entry under a key of its own, and rank 0 copies them all to one Board. A
// rank believes a board that shows its fresh nonce, and rank 0 believes an entry that echoes its
// own, so leftovers are never mistaken for peers. Later rounds reuse the same keys. Stores can't
// wait for a value to change, so ranks poll, which also lets them see Ctrl-C and a dead peer.
// A rank that gives up writes the reason under each nonce it can see, and its peers fail with it.

#ifndef SHOAL_RENDEZVOUS_RENDEZVOUS_H_
#define SHOAL_RENDEZVOUS_RENDEZVOUS_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/token.h"
#include "ipc/endpoint.h"
#include "rendezvous/messages.h"
#include "rendezvous/rank_names.h"
#include "rendezvous/store.h"

namespace shoal {

// For one thread. Rank 0 may be the store's host, and the next group may reuse its keys, so the
// ranks must pass a barrier of another kind after their last round.
class Rendezvous {
 public:
  // Returns once all ranks are there and agree on their number, on Shoal's version and on
  // `settings`. `store` must outlive the result. `timeout` bounds each round.
  static absl::StatusOr<std::unique_ptr<Rendezvous>> Join(Store& store, int rank, RankNames names,
                                                          const std::string& settings,
                                                          Duration timeout);

  int rank() const { return rank_; }
  int size() const { return names_.size(); }
  const RankNames& names() const { return names_; }
  Duration timeout() const { return timeout_; }

  // The same on all ranks, and never used before: a prefix under which no key is stale.
  const Token& run() const { return own_.echo; }

  const ipc::Address& address(int rank) const { return identities_[rank].address; }

  // One round: every rank's value, in rank order. If one rank passes an error, all get it.
  absl::StatusOr<std::vector<std::string>> AllGather(absl::StatusOr<std::string> value);

 private:
  Rendezvous(Store& store, int rank, RankNames names, Duration timeout);

  absl::Status CompleteRound();
  absl::Status PollUntilComplete();
  absl::Status Poll();
  absl::Status CollectEntries();
  absl::Status ReadBoard();
  absl::Status CheckTerms();
  absl::Status ReadLetter();
  absl::StatusOr<std::optional<rendezvous::Entry>> FindEntry(int rank);
  absl::Status PublishEntry();

  // Whether `rank`'s entry on the board belongs to this run.
  bool Confirmed(int rank) const;
  std::vector<int> Missing() const;
  bool KnownDead(int rank) const;
  std::optional<int> FindDeadRank() const;

  // Tells the peers, and returns `failure`.
  absl::Status GiveUp(const absl::Status& failure);
  absl::StatusOr<bool> SendLetters(const absl::Status& failure,
                                   std::vector<std::vector<Token>>& addressed);
  void OutstayPeers();

  Store& store_;
  const int rank_;
  const RankNames names_;
  const Duration timeout_;
  rendezvous::Entry own_;
  rendezvous::Board board_;
  std::vector<rendezvous::Identity> identities_;
  bool told_by_peer_ = false;
};

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_RENDEZVOUS_H_
