#ifndef SHOAL_COLLECTIVES_GROUP_GROUP_CONTEXT_H_
#define SHOAL_COLLECTIVES_GROUP_GROUP_CONTEXT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "base/token.h"
#include "collectives/topology.h"
#include "rendezvous/rank_names.h"

namespace shoal {

class FailureDetector;

// What all parts of one rank's membership of a group share, on the host and on a GPU: who the
// ranks are, the timeout, the count of calls and the first failure. Thread-safe. Never touched by a
// forked child.
//
// The first failure on any rank (a death, a timeout, a disagreement, an abort) becomes every
// rank's, and from then on everything fails at once. Its status carries a Failure.
class GroupContext {
 public:
  GroupContext(Topology topology, RankNames names, Token run, Duration timeout);
  GroupContext(const GroupContext&) = delete;
  GroupContext& operator=(const GroupContext&) = delete;
  ~GroupContext() { Leave(); }

  // Between these two the rank is in the group, and detector() is valid. Whoever keeps a reference
  // to that, or to its parts, must have stopped before Leave. The rest may be used at any time.
  absl::Status Enter(std::shared_ptr<FailureDetector> detector);
  void Leave();
  FailureDetector& detector() const { return *detector_; }

  int rank() const { return topology_.rank(); }
  int size() const { return topology_.size(); }
  const Topology& topology() const { return topology_; }
  const RankNames& names() const { return names_; }
  const Token& run() const { return run_; }  // See Rendezvous::run.

  Duration timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Duration timeout) { timeout_.store(timeout, std::memory_order_relaxed); }

  // What failures call the group.
  void set_description(std::string description);

  // The collectives that have begun. BeginCall is for one thread at a time.
  uint64_t calls() const { return calls_.load(std::memory_order_relaxed); }
  uint64_t BeginCall() {
    const uint64_t number = calls() + 1;
    calls_.store(number, std::memory_order_relaxed);
    return number;
  }

  // The ranks for which the running collective has been waiting long, if any.
  std::vector<int> late_ranks() const;
  void NoteLateRanks(std::vector<int> ranks);

  // The first failure, DestroyedError() once this rank has left, or OK.
  absl::Status failure() const;

  // Each makes `cause` the group's failure unless it has one, and returns the first. A cause that
  // carries no Failure is laid to this rank. FailHere puts this rank's name in front of the text,
  // and Abort also makes the code Aborted.
  absl::Status Fail(const absl::Status& cause);
  absl::Status FailHere(const absl::Status& cause);
  absl::Status Abort(const absl::Status& cause);

  // OK while `rank` is in the group, and otherwise the failure of a wait that needs it.
  absl::Status CheckPresence(int rank) const;

  // Fails the group for the reason why the network has lost `rank`: its goodbye, or the lack of
  // one, will soon tell. `broken` is what the network said.
  absl::Status FailForLostConnection(int rank, const absl::Status& broken);

 private:
  std::shared_ptr<FailureDetector> DetectorIfEntered() const;
  absl::Status Attributed(const absl::Status& cause, absl::StatusCode code) const;

  const Topology topology_;
  const RankNames names_;
  const Token run_;
  std::atomic<Duration> timeout_;
  std::atomic<uint64_t> calls_{0};

  mutable std::mutex mutex_;
  std::shared_ptr<FailureDetector> detector_;
  std::string description_;
  std::vector<int> late_ranks_;
};

// For a call on a group that this rank has left.
absl::Status DestroyedError();

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GROUP_GROUP_CONTEXT_H_
