#ifndef SHOAL_STREAM_EVENT_H_
#define SHOAL_STREAM_EVENT_H_

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "base/deadline.h"

struct CUevent_st;

namespace shoal {

// The progress of a stream, which each kind of device implements. Thread-safe.
class Timeline {
 public:
  virtual ~Timeline() = default;

  virtual bool Reached(uint64_t position) const = 0;
  virtual absl::Status Await(uint64_t position, Deadline deadline) const = 0;
  virtual CUevent_st* cuda_handle() const { return nullptr; }
};

// A point in a stream, complete once all the work queued before it has ended. A cheap value that
// any thread may use, and that may outlive its stream.
class Event {
 public:
  // Complete from the start.
  Event() = default;
  Event(std::shared_ptr<const Timeline> timeline, uint64_t position)
      : timeline_(std::move(timeline)), position_(position) {}

  // True if Synchronize would not wait.
  bool Query() const { return timeline_ == nullptr || timeline_->Reached(position_); }

  // Waits until the event is complete, and returns the first failure of the work before it.
  absl::Status Synchronize(Deadline deadline) const {
    return timeline_ == nullptr ? absl::OkStatus() : timeline_->Await(position_, deadline);
  }

  // The cudaEvent_t behind an event of a CUDA stream, valid while this lives. Otherwise null.
  CUevent_st* cuda_handle() const { return timeline_ ? timeline_->cuda_handle() : nullptr; }

 private:
  std::shared_ptr<const Timeline> timeline_;
  uint64_t position_ = 0;
};

}  // namespace shoal

#endif  // SHOAL_STREAM_EVENT_H_
