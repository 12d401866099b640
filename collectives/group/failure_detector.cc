#include "collectives/group/failure_detector.h"

#include <algorithm>
#include <string>

#include "base/failure.h"

namespace shoal {

absl::Status FailureDetector::Start() {
  if (control_ == nullptr) return absl::OkStatus();
  return control_->Start([this](const absl::Status& cause) { Fail(cause).IgnoreError(); });
}

void FailureDetector::Leave(uint64_t calls) {
  if (failure().ok() && control_ != nullptr) control_->SayGoodbye(calls, absl::OkStatus());
  segment_->own_header().left.store(1, std::memory_order_release);
}

absl::Status FailureDetector::Fail(const absl::Status& cause) {
  if (const std::lock_guard lock(mutex_); !segment_->failed()) {
    // The text first, in this rank's own header: dying halfway then leaves nothing half-written.
    shm::RankHeader& own = segment_->own_header();
    own.failure_size =
        EncodeError(cause, own.failure.size()).copy(own.failure.data(), own.failure.size());
    shm::GroupHeader& group = segment_->group();
    uint32_t none = 0;
    if (group.failed_by.compare_exchange_strong(none, segment_->rank() + 1)) {
      for (EventCount& event : group.step_events) event.Notify();
      for (int rank = 0; rank < segment_->size(); ++rank) {
        segment_->header(rank).message_event.WakeAll();
      }
    }
  }
  return failure();
}

absl::Status FailureDetector::failure() {
  const uint32_t failed_by = segment_->group().failed_by.load(std::memory_order_acquire);
  if (failed_by == 0) return absl::OkStatus();
  const shm::RankHeader& author =
      segment_->header(static_cast<int>((failed_by - 1) % segment_->size()));
  absl::Status first = DecodeError(
      {author.failure.data(), std::min<size_t>(author.failure_size, author.failure.size())});
  // Before anyone here can learn of the failure, and end the process for it.
  if (control_ != nullptr) control_->SayGoodbye(0, first);
  return first;
}

Presence FailureDetector::PresenceOf(int rank) const {
  if (!topology_.IsNeighbour(rank)) {
    // The closing first, as a goodbye comes before it.
    const bool closed = control_->Closed(rank);
    if (control_->Goodbye(rank)) return Presence::kLeft;
    return closed ? Presence::kDead : Presence::kHere;
  }
  // Likewise: a rank that leaves sets its flag, and then gives up its lock.
  const int index = topology_.IndexOf(rank);
  const bool alive = segment_->Alive(index);
  if (segment_->header(index).left.load(std::memory_order_acquire) != 0) return Presence::kLeft;
  return alive ? Presence::kHere : Presence::kDead;
}

uint64_t FailureDetector::CallsOf(int rank) const {
  return topology_.IsNeighbour(rank) ? 0 : control_->Goodbye(rank).value_or(0);
}

}  // namespace shoal
