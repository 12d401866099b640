#ifndef SHOAL_COLLECTIVES_COMMUNICATOR_H_
#define SHOAL_COLLECTIVES_COMMUNICATOR_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "collectives/call.h"
#include "collectives/route.h"
#include "collectives/transfer.h"

namespace shoal {

// One way of moving data among a fixed set of ranks.
//
// The first failure on any rank (a death, a timeout, a disagreement, an abort) becomes every
// rank's, and from then on everything fails at once. The one error that is not a failure is a
// call that all ranks refuse. Run is for one thread at a time; the rest is thread-safe, and may
// overlap with it. Destruction needs no peer, and fails the transfers that are still pending.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Returns when this rank's output is complete and no peer needs its buffers. All ranks must
  // call it, also with a refused call. Unless they agree, no output is written.
  virtual absl::StatusOr<Route> Run(const Call& call) = 0;

  // Starts a valid send or receive, which goes on by itself, and says which way it goes.
  virtual Route Post(std::shared_ptr<Transfer> transfer) = 0;

  // Lends the calling thread to a posted transfer for as long as that speeds it up.
  virtual void Drive(const Transfer& transfer, Deadline deadline) = 0;

  // Ends the pending receives without failing the group, and waits for the pending sends.
  virtual absl::Status FinishTransfers(Duration timeout, Deadline deadline) = 0;

  // Fails the group with `cause`, unless it has failed already. Pending work ends promptly.
  virtual void Abort(const absl::Status& cause) = 0;

  // The first failure, or OK.
  virtual absl::Status failure() const = 0;

  // OK while `rank` is in the group, and otherwise the error for a wait that needs it.
  virtual absl::Status PresenceOf(int rank) const = 0;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_COMMUNICATOR_H_
