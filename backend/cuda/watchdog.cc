#include "backend/cuda/watchdog.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/thread.h"

namespace shoal {
namespace {

// A peer may finish a call and exit a moment before this rank's GPU has finished it too.
constexpr Duration kAbsenceGrace = std::chrono::milliseconds(500);

// An aborted call ends like any other, so its event alone would pass garbage off as a result.
class CheckedEvent final : public Timeline {
 public:
  CheckedEvent(Event event, std::shared_ptr<Watchdog> watchdog)
      : event_(std::move(event)), watchdog_(std::move(watchdog)) {}

  bool Reached(uint64_t /*position*/) const override { return event_.Query(); }

  absl::Status Await(uint64_t /*position*/, Deadline deadline) const override {
    SHOAL_RETURN_IF_ERROR(event_.Synchronize(deadline));
    return watchdog_->Check();
  }

  CUevent_st* cuda_handle() const override { return event_.cuda_handle(); }

 private:
  const Event event_;
  const std::shared_ptr<Watchdog> watchdog_;
};

}  // namespace

absl::Status Watchdog::Add(DeviceCommunicator& route) {
  const std::lock_guard lock(mutex_);
  SHOAL_RETURN_IF_ERROR(failure_);
  // NCCL is added first and aborted last, as that waits for the IPC kernels on its stream.
  routes_.push_front(&route);
  if (thread_.joinable()) return absl::OkStatus();
  SHOAL_ASSIGN_OR_RETURN(thread_, StartThread("shoal-watchdog", [this] { Serve(); }));
  return absl::OkStatus();
}

void Watchdog::Stop() {
  {
    const std::lock_guard lock(mutex_);
    CheckLocked().IgnoreError();
    host_ = nullptr;
    pending_.clear();
  }
  stop_.notify_one();
  if (thread_.joinable()) thread_.join();
}

Event Watchdog::Watch(Event end, std::string name, std::vector<int> peers, Duration timeout) {
  const std::lock_guard lock(mutex_);
  pending_.push_back({end, std::move(name), std::move(peers), timeout});
  return {std::make_shared<CheckedEvent>(std::move(end), shared_from_this()), 0};
}

absl::Status Watchdog::Check() {
  const std::lock_guard lock(mutex_);
  return CheckLocked();
}

absl::Status Watchdog::CheckLocked() {
  if (host_ == nullptr || !failure_.ok()) return failure_;
  absl::Status cause = host_->failure();
  for (DeviceCommunicator* route : routes_) {
    if (cause.ok()) cause = route->failure();
  }
  if (cause.ok()) cause = CheckOldest();
  if (cause.ok()) return cause;
  host_->Abort(cause).IgnoreError();
  failure_ = host_->failure();
  return failure_;
}

absl::Status Watchdog::CheckOldest() {
  while (!pending_.empty() && pending_.front().end.Query()) {
    const Pending ended = std::move(pending_.front());
    pending_.pop_front();
    SHOAL_RETURN_IF_ERROR(Annotate(ended.name, ended.end.Synchronize(Deadline::Never())));
  }
  if (pending_.empty()) return absl::OkStatus();
  Pending& oldest = pending_.front();
  if (!oldest.deadline) {
    oldest.deadline = Deadline::After(oldest.timeout);
    oldest.grace = Deadline::After(kAbsenceGrace);
  }
  if (oldest.deadline->Expired()) {
    return absl::DeadlineExceededError(absl::StrCat(oldest.name, " timed out (the timeout is ",
                                                    FormatDuration(oldest.timeout),
                                                    ") on the GPU, though every rank made it"));
  }
  if (!oldest.grace->Expired()) return absl::OkStatus();
  // A peer that is gone at two looks, a grace apart, is not coming.
  SHOAL_RETURN_IF_ERROR(Annotate(oldest.name, oldest.absence));
  for (const int peer : oldest.peers) {
    // A peer that has left in good order made the call, and saw its own part of it end.
    const absl::Status absence = host_->CheckPresence(peer);
    const std::optional<Failure> why = Failure::Of(absence);
    if (!why || why->kind != Failure::Kind::kLeft) oldest.absence.Update(absence);
  }
  oldest.grace = Deadline::After(kAbsenceGrace);
  return absl::OkStatus();
}

void Watchdog::Serve() {
  std::unique_lock lock(mutex_);
  while (CheckLocked().ok()) {
    if (host_ == nullptr) return;
    stop_.wait_for(lock, kWatchInterval);
  }
  lock.unlock();  // An abort can wait for the GPU. No route is added after a failure.
  for (DeviceCommunicator* route : routes_) route->Abort();
}

}  // namespace shoal
