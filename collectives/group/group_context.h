#ifndef SHOAL_COLLECTIVES_GROUP_GROUP_CONTEXT_H_
#define SHOAL_COLLECTIVES_GROUP_GROUP_CONTEXT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "base/deadline.h"
#include "base/token.h"
#include "collectives/group/call_record.h"
#include "collectives/topology.h"
#include "rendezvous/rank_names.h"

namespace shoal {

class FailureDetector;

// What all parts of one rank's membership of a group share, on the host and on a GPU: who the
// ranks are, the timeout, the record of calls and the first failure. Thread-safe. Never touched by
// a forked child.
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
  absl::Status Enter(std::shared_ptr<FailureDetector> detector,
                     std::unique_ptr<RecordMemory> record);
  void Leave();
  FailureDetector& detector() const { return *detector_; }

  // Null unless the rank is in the group. It keeps the detector valid past Leave.
  std::shared_ptr<FailureDetector> DetectorIfEntered() const;

  int rank() const { return topology_.rank(); }
  int size() const { return topology_.size(); }
  const Topology& topology() const { return topology_; }
  const RankNames& names() const { return names_; }
  const Token& run() const { return run_; }  // See Rendezvous::run.

  Duration timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Duration timeout) { timeout_.store(timeout, std::memory_order_relaxed); }

  // What failures call the group.
  void set_description(std::string description);

  // Ends for a message, which may be empty: ` (in group "name")`, and a sentence about the first
  // few of `ranks`, like ". The call record shows that rank 1 had last finished call 117, barrier".
  std::string InGroup() const;
  std::string LastCallsOf(absl::Span<const int> ranks) const;

  // Open from Enter to Leave.
  CallRecord& record() { return record_; }
  const CallRecord& record() const { return record_; }

  // The collectives that have begun.
  uint64_t calls() const { return record_.calls(); }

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

  // Fails the group when a wait on the network for `peer` has run out. It names one machine's ranks
  // that do not answer. If all do, it names those of `peer`'s machine that have not begun this
  // rank's call, or else that whole machine.
  absl::Status FailForSilence(int peer, Duration timeout);

  // Fails the group for the reason why the network has lost `rank`: its goodbye, or the lack of
  // one, will soon tell. `broken` is what the network said.
  absl::Status FailForLostConnection(int rank, const absl::Status& broken);

 private:
  absl::Status Attributed(const absl::Status& cause, absl::StatusCode code) const;
  std::vector<std::optional<uint64_t>> AskForCalls(absl::Span<const int> ranks) const;
  absl::Status WithLastCalls(const absl::Status& cause) const;

  const Topology topology_;
  const RankNames names_;
  const Token run_;
  std::atomic<Duration> timeout_;
  CallRecord record_{topology_};

  mutable std::mutex mutex_;
  std::shared_ptr<FailureDetector> detector_;
  std::string description_;
  std::vector<int> late_ranks_;
};

// For a call on a group that this rank has left.
absl::Status DestroyedError();

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GROUP_GROUP_CONTEXT_H_
