#ifndef SHOAL_COLLECTIVES_DEVICE_COMMUNICATOR_H_
#define SHOAL_COLLECTIVES_DEVICE_COMMUNICATOR_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/communicator.h"
#include "collectives/message.h"
#include "stream/stream.h"

namespace shoal {

// A call on which all ranks have agreed, with what they have learned of each other's arguments.
struct AgreedCall {
  const Call& call;
  size_t longest;  // The size of the largest part on any rank.
  bool listed;     // Whether any rank has its parts in a list.
};

// One way of running calls on a GPU's memory. Each has one stream, and a call reads and writes its
// buffers as that gets there. The caller fails the group for an error. Queue and Exchange are for
// one thread at a time, and the rest is thread-safe.
class DeviceCommunicator {
 public:
  virtual ~DeviceCommunicator() = default;

  // All ranks must call it. It may make calls on `host` before it returns.
  virtual absl::Status Queue(const AgreedCall& agreed, Communicator& host) = 0;

  // All of the messages progress together.
  virtual absl::Status Exchange(absl::Span<const Message> /*sends*/,
                                absl::Span<const Message> /*receives*/) {
    return absl::UnimplementedError("this route takes no messages");
  }

  // An error that queued work has met, or OK.
  virtual absl::Status failure() { return absl::OkStatus(); }

  // Ends the queued work, whose outputs are then undefined. It may wait for the GPU.
  virtual void Abort() {}
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_DEVICE_COMMUNICATOR_H_
