#include "base/completion.h"

#include <algorithm>
#include <utility>

#include "base/interrupt.h"
#include "base/status.h"

namespace shoal {

void Completion::Finish(absl::Status status) {
  status_ = std::move(status);
  State unwatched = State::kPending;
  if (state_.compare_exchange_strong(unwatched, State::kDone)) return;
  const std::lock_guard lock(mutex_);
  state_.store(State::kDone, std::memory_order_release);
  finished_.notify_all();
  for (const std::function<void()>& hook : hooks_) hook();
  hooks_.clear();
}

std::unique_lock<std::mutex> Completion::Watch() {
  std::unique_lock lock(mutex_);
  State unwatched = State::kPending;
  state_.compare_exchange_strong(unwatched, State::kWatched);
  return lock;
}

absl::Status Completion::Await(Deadline deadline) {
  while (!done()) {
    if (deadline.Expired()) return absl::DeadlineExceededError("the wait timed out");
    {
      std::unique_lock lock = Watch();
      const Duration limit = std::min(kWatchInterval, deadline.Remaining());
      if (finished_.wait_for(lock, limit, [this] { return done(); })) break;
    }
    SHOAL_RETURN_IF_ERROR(CheckInterrupt());
  }
  return absl::OkStatus();
}

void Completion::AwaitUninterruptibly() {
  std::unique_lock lock = Watch();
  finished_.wait(lock, [this] { return done(); });
}

void Completion::Then(std::function<void()> callback) {
  AddHook([callback = std::move(callback), nested = InCallback()]() mutable {
    PostCallback(std::move(callback), nested);
  });
}

void Completion::AddHook(std::function<void()> hook) {
  const std::unique_lock lock = Watch();
  if (done()) {
    hook();
  } else {
    hooks_.push_back(std::move(hook));
  }
}

}  // namespace shoal
