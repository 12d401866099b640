#ifndef SHOAL_COLLECTIVES_COMMUNICATOR_H_
#define SHOAL_COLLECTIVES_COMMUNICATOR_H_

#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/route.h"

namespace shoal {

// One way of running collectives on host memory. Every error has failed the group, except that of
// a call which all ranks refuse. Destruction needs no peer.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Returns when this rank's output is complete and no peer needs its buffers. All ranks must
  // call it, also with a refused call. Unless they agree, no output is written. For one
  // thread at a time.
  virtual absl::StatusOr<Route> Run(const Call& call) = 0;

  // After a failure, on any thread: closes what nothing will use again. It may take long.
  virtual void Disconnect() {}
};

// Runs a collective whose buffers are on a GPU, with the same rules for errors. It returns when
// the call is queued there, and has the group's Communicator to itself until then.
class DeviceRunner {
 public:
  virtual absl::StatusOr<Route> Run(const Call& call, Communicator& host) = 0;

 protected:
  ~DeviceRunner() = default;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_COMMUNICATOR_H_
