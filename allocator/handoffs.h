// Makes the receiver of a device block wait, on its GPU, for what the sender had queued.
//
// Each open ticket has an interprocess event to itself: with a shared one, a receiver would also
// wait for the sender's later work, which may be waiting for it. The receiver queues its wait
// before it redeems the ticket, and from then on the event may be recorded again. Events are never
// destroyed, since CUDA leaves a peer's use of a destroyed one undefined.

#ifndef SHOAL_ALLOCATOR_HANDOFFS_H_
#define SHOAL_ALLOCATOR_HANDOFFS_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "allocator/ledger.h"
#include "allocator/segment.h"
#include "cuda/gpu.h"
#include "stream/stream.h"

namespace shoal::allocator {

// Not thread-safe. Waits for nothing.
class Handoffs {
 public:
  // Records an event on `stream` for `claim`. All zeros if too many tickets are open: the caller
  // must then wait for the stream itself.
  absl::StatusOr<cuda::IpcHandle> Record(const Stream& stream,
                                         const std::shared_ptr<Segment>& segment,
                                         const Ledger::Claim& claim);

  // Holds back the later work of `stream` for what Record gave, here or in another process.
  absl::Status Wait(const Stream& stream, const cuda::IpcHandle& handle) const;

 private:
  struct Handoff {
    int gpu;
    CUevent_st* event;
    cuda::IpcHandle handle;
    std::weak_ptr<Segment> segment;
    Ledger::Claim claim;
  };

  std::vector<Handoff> handoffs_;
};

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_HANDOFFS_H_
