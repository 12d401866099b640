#include "base/completion.h"

#include <algorithm>
#include <utility>

#include "base/interrupt.h"
#include "base/status.h"

namespace shoal {

void Completion::Finish(absl::Status status) {
  const std::lock_guard lock(mutex_);
  status_ = std::move(status);
  done_.store(true, std::memory_order_release);
  finished_.notify_all();
  for (std::function<void()>& callback : callbacks_) PostCallback(std::move(callback), nested_);
  callbacks_.clear();
}

absl::Status Completion::Await(Deadline deadline) {
  while (!done()) {
    if (deadline.Expired()) return absl::DeadlineExceededError("the wait timed out");
    {
      std::unique_lock lock(mutex_);
      const Duration limit = std::min(kWatchInterval, deadline.Remaining());
      if (finished_.wait_for(lock, limit, [this] { return done(); })) break;
    }
    SHOAL_RETURN_IF_ERROR(CheckInterrupt());
  }
  return absl::OkStatus();
}

void Completion::AwaitUninterruptibly() {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [this] { return done(); });
}

void Completion::Then(std::function<void()> callback) {
  const std::lock_guard lock(mutex_);
  if (done()) {
    PostCallback(std::move(callback), nested_);
  } else {
    callbacks_.push_back(std::move(callback));
  }
}

}  // namespace shoal
