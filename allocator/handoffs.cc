#include "allocator/handoffs.h"

#include <algorithm>

#include "base/status.h"

namespace shoal::allocator {
namespace {

// The driver has only so many interprocess events, and each takes it a while to make.
constexpr size_t kMostEvents = 256;

}  // namespace

absl::StatusOr<cuda::IpcHandle> Handoffs::Record(const Stream& stream,
                                                 const std::shared_ptr<Segment>& segment,
                                                 const Ledger::Claim& claim) {
  SHOAL_ASSIGN_OR_RETURN(const cuda::Gpu* gpu, cuda::Gpu::Get(stream.gpu()));
  auto spare = std::ranges::find_if(handoffs_, [&](const Handoff& handoff) {
    const std::shared_ptr<Segment> of_claim = handoff.segment.lock();
    return handoff.gpu == stream.gpu() && !(of_claim && of_claim->ledger().IsOpen(handoff.claim));
  });
  if (spare == handoffs_.end()) {
    if (handoffs_.size() == kMostEvents) return cuda::IpcHandle();
    Handoff made = {.gpu = stream.gpu()};
    SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(*gpu, cuEventCreate, &made.event,
                                     cuda::kEventInterprocess | cuda::kEventDisableTiming));
    SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(*gpu, cuIpcGetEventHandle, &made.handle, made.event));
    spare = handoffs_.insert(handoffs_.end(), made);
  }
  SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(*gpu, cuEventRecord, spare->event, stream.cuda_handle()));
  spare->segment = segment;
  spare->claim = claim;
  return spare->handle;
}

absl::Status Handoffs::Wait(const Stream& stream, const cuda::IpcHandle& handle) const {
  if (handle == cuda::IpcHandle()) return absl::OkStatus();
  SHOAL_ASSIGN_OR_RETURN(const cuda::Gpu* gpu, cuda::Gpu::Get(stream.gpu()));
  const auto wait = [&](CUevent_st* event) {
    return SHOAL_CUDA(*gpu, cuStreamWaitEvent, stream.cuda_handle(), event, 0);
  };
  // A process can't open a handle of its own.
  const auto own = std::ranges::find(handoffs_, handle, &Handoff::handle);
  if (own != handoffs_.end()) return wait(own->event);
  CUevent_st* event = nullptr;
  SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(*gpu, cuIpcOpenEventHandle, &event, handle));
  absl::Status status = wait(event);
  SHOAL_CUDA(*gpu, cuEventDestroy_v2, event).IgnoreError();
  return status;
}

}  // namespace shoal::allocator
