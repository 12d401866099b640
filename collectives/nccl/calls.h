// Shoal's calls as NCCL's. What is queued reads and writes device memory as its stream gets there.

#ifndef SHOAL_COLLECTIVES_NCCL_CALLS_H_
#define SHOAL_COLLECTIVES_NCCL_CALLS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "collectives/call.h"
#include "collectives/message.h"
#include "collectives/nccl/connection.h"
#include "stream/stream.h"

namespace shoal::nccl {

// How well NCCL can make a call. All ranks must go by the worst that any of them finds.
enum class Fit : uint8_t {
  kDirect,
  kByParts,  // Its parts come in a list, so it takes a call of NCCL's for each.
  kNone,     // NCCL lacks the reduction, or would not allow the buffers to overlap so.
};

Fit FitOf(const Call& call);

absl::Status Queue(Connection& connection, const Call& call, Fit fit, const Stream& stream,
                   Connection::Check check);

// All of the messages progress together.
absl::Status Queue(Connection& connection, absl::Span<const Message> sends,
                   absl::Span<const Message> receives, const Stream& stream,
                   Connection::Check check);

}  // namespace shoal::nccl

#endif  // SHOAL_COLLECTIVES_NCCL_CALLS_H_
