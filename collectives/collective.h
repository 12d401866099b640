// The collectives, as values to hand to ProcessGroup::Run or Start.
//
// An input and an output may be the very same memory, or part for part: a gather's input may be
// its own place in the output. Any other overlap is refused. Arguments that only the root uses
// are ignored elsewhere.

#ifndef SHOAL_COLLECTIVES_COLLECTIVE_H_
#define SHOAL_COLLECTIVES_COLLECTIVE_H_

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/buffer.h"
#include "collectives/executor.h"
#include "collectives/operation.h"
#include "collectives/reduction.h"

namespace shoal {

class DeviceRunner;

// One rank's arguments. Make one with the functions below.
struct Collective {
  Operation operation = Operation::kBarrier;
  Parts input;
  Parts output;
  Reduction reduction;
  int root = 0;

  // Replaces the group's timeout.
  std::optional<Duration> timeout;

  // For layers above: a digest of anything else that all ranks must agree on, and a reason why
  // this rank can't make the call, which its peers are then told.
  uint64_t context = 0;
  absl::Status refusal;

  // Also for them: copies the output on to memory that peers may have passed too. It runs once the
  // output is complete, and no rank of this machine returns before it has.
  const std::function<void()>* copy_out = nullptr;

  // And for buffers in a GPU's memory: what the group runs in its Communicator's place. That may
  // make any number of calls on the host, and all of them are numbered and counted as this one.
  DeviceRunner* device_runner = nullptr;

  // For any caller: threads that a large call may use. It must outlive the call.
  Executor* executor = nullptr;
};

namespace collective_internal {

// Field by field. For braces GCC first clears the whole object with a string instruction, which
// takes a twentieth of a small call's time.
inline Collective Make(Operation operation, const Parts& input, const Parts& output,
                       Reduction reduction = {}, int root = 0) {
  Collective collective;
  collective.operation = operation;
  collective.input = input;
  collective.output = output;
  collective.reduction = reduction;
  collective.root = root;
  return collective;
}

}  // namespace collective_internal

// Every rank gets the reduction of all inputs.
inline Collective AllReduce(Buffer input, Buffer output, Reduction reduction = {}) {
  return collective_internal::Make(Operation::kAllReduce, input, output, reduction);
}
inline Collective AllReduce(Buffer data, Reduction reduction = {}) {
  return AllReduce(data, data, reduction);
}

// The root's `data` becomes the reduction of all. The others' is left as it was.
inline Collective Reduce(Buffer data, int root, Reduction reduction = {}) {
  return collective_internal::Make(Operation::kReduce, data, data, reduction, root);
}

// Rank r gets the reduction of every rank's part r.
inline Collective ReduceScatter(Parts input, Buffer output, Reduction reduction = {}) {
  return collective_internal::Make(Operation::kReduceScatter, input, output, reduction);
}

// Every rank's `data` becomes the root's.
inline Collective Broadcast(Buffer data, int root) {
  return collective_internal::Make(Operation::kBroadcast, data, data, {}, root);
}

// Part r of every output becomes rank r's input.
inline Collective AllGather(Buffer input, Parts output) {
  return collective_internal::Make(Operation::kAllGather, input, output);
}

// Part r of the root's output becomes rank r's input.
inline Collective Gather(Buffer input, Parts output, int root) {
  return collective_internal::Make(Operation::kGather, input, output, {}, root);
}

// Rank r gets part r of the root's input.
inline Collective Scatter(Parts input, Buffer output, int root) {
  return collective_internal::Make(Operation::kScatter, input, output, {}, root);
}

// Part s of rank r's output becomes part r of rank s's input.
inline Collective AllToAll(Parts input, Parts output) {
  return collective_internal::Make(Operation::kAllToAll, input, output);
}

// Ends on no rank before it has begun on all.
inline Collective Barrier() { return collective_internal::Make(Operation::kBarrier, {}, {}); }

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_COLLECTIVE_H_
