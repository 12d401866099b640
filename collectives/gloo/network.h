// All that Shoal asks of Gloo. There are two implementations, as a process can hold only one Gloo:
// the system's library (gloo_network.h), and the copy inside torch (backend/torch).

#ifndef SHOAL_COLLECTIVES_GLOO_NETWORK_H_
#define SHOAL_COLLECTIVES_GLOO_NETWORK_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "base/deadline.h"

namespace shoal {

class AddressBook;

// Connections between every two of a set of processes. Thread-safe. Nothing here throws or times
// out. Destroy its requests first; then destroying it closes the connections.
class Network {
 public:
  // A posted send or receive. Once it is destroyed its memory is not touched, but if it had not
  // ended, its connection is of no more use.
  class Request {
   public:
    virtual ~Request() = default;

    // True when it has ended, after which this must not be called again. False after Wake, even
    // if it has ended. An error if the connection closed before the data began to move; if it
    // closes later, only Wake ends the wait. For one thread at a time.
    virtual absl::StatusOr<bool> Wait() = 0;

    // Ends the current or the next Wait.
    virtual void Wake() = 0;
  };

  virtual ~Network() = default;

  // Neither waits. Messages match by peer and tag, in order, and no data moves until the receive
  // is posted. A message is never empty, and may be shorter than its receive but never longer:
  // Gloo would abort the process.
  virtual absl::StatusOr<std::unique_ptr<Request>> Send(int peer, int tag,
                                                        absl::Span<std::byte> data) = 0;
  virtual absl::StatusOr<std::unique_ptr<Request>> Receive(int peer, int tag,
                                                           absl::Span<std::byte> data) = 0;
};

// Connects process `rank` to the others of `size`, which all call this too. It is called once for
// each interface, on a thread of its own, and may be left behind if the group fails meanwhile.
using NetworkFactory = absl::StatusOr<std::unique_ptr<Network>> (*)(
    const std::shared_ptr<AddressBook>& addresses, int rank, int size, Duration timeout);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GLOO_NETWORK_H_
