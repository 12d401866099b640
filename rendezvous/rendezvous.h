// How the ranks of a new group meet through a store that may hold anything from earlier runs.
//
// Each rank writes its Entry, with a fresh nonce, under a key of its own. Rank 0 answers with a
// Welcome that shows that nonce and its own, which the rank then echoes in its entry, so leftovers
// are never mistaken for peers. Once rank 0 has every entry of a round, it copies them to one Board
// and announces that under a small key. Later rounds reuse the same keys.
//
// Stores can't wait for a value to change, so ranks poll, which also lets them see Ctrl-C and a
// dead peer. Only rank 0's polls grow with the group: another rank reads the board once a round.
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

  // These say whether the round is complete. `thorough` adds looks that can wait for a long poll.
  absl::StatusOr<bool> Poll(bool thorough);
  absl::StatusOr<bool> CollectEntries();
  absl::StatusOr<bool> ReadBoard();

  absl::Status SendWelcome(int rank, const rendezvous::Entry& entry);
  absl::Status ReadWelcome();
  absl::Status EchoOtherVersion();
  absl::Status CheckTerms(int rank);
  absl::Status ReadLetter();
  absl::StatusOr<std::optional<rendezvous::Entry>> FindEntry(int rank);
  absl::Status PublishEntry();

  // The store's operations, within the round's timeout.
  absl::Status Set(const std::string& key, const std::string& value);
  absl::StatusOr<std::optional<std::string>> Find(const std::string& key);

  // Whether `entry` belongs to this run, and whether it is also of this round.
  bool Confirmed(const rendezvous::Entry& entry) const;
  bool Current(const rendezvous::Entry& entry) const;
  absl::Status TimeoutError();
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
  Deadline deadline_ = Deadline::Never();  // Of this round.
  rendezvous::Entry own_;
  rendezvous::Board board_;
  std::vector<rendezvous::Identity> identities_;
  std::vector<bool> nearby_;  // The ranks whose endpoints were in reach when they were first seen.
  Token other_version_;       // The nonce that EchoOtherVersion last echoed.
  bool told_by_peer_ = false;
};

absl::Status DiedWhileFormingError(const RankNames& names, int rank);

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_RENDEZVOUS_H_
