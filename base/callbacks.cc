#include "base/callbacks.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/fork.h"
#include "base/status.h"
#include "base/thread.h"

namespace shoal {
namespace {

constexpr Duration kStuckAfter = std::chrono::seconds(2);

// A thread with nothing to do for this long exits, so that none outstays the groups it served.
constexpr Duration kIdleLife = std::chrono::seconds(1);

constinit thread_local bool in_callback = false;

class CallbackPool {
 public:
  void Post(std::function<void()> callback, bool nested) {
    const std::lock_guard lock(mutex_);
    (nested ? nested_ : ordered_).push_back(std::move(callback));
    Recruit();
  }

  absl::StatusOr<std::shared_ptr<void>> Reserve() {
    const std::lock_guard lock(mutex_);
    // A running callback's thread will do, unless that callback is the one that waits.
    if (idle_ == 0 && (running_ == 0 || in_callback) && !stopped_)
      SHOAL_RETURN_IF_ERROR(AddThread());
    ++reservations_;
    return std::shared_ptr<void>(this, [this, stamp = ProcessStamp()](void*) {
      if (stamp.inherited()) return;
      const std::lock_guard lock(mutex_);
      --reservations_;
    });
  }

  void Stop(Deadline deadline) {
    std::unique_lock lock(mutex_);
    drained_.wait_for(lock, deadline.Remaining(), [this] { return running_ == 0 && !queued(); });
    stopped_ = true;
  }

 private:
  bool queued() const { return !nested_.empty() || !ordered_.empty(); }

  // Keeps one thread free while anything is queued. If none can be started, a running callback's
  // thread or the next Post picks the queue up.
  void Recruit() {
    if (stopped_ || !queued()) return;
    if (idle_ > 0) {
      posted_.notify_one();
    } else {
      AddThread().IgnoreError();
    }
  }

  absl::Status AddThread() {
    SHOAL_ASSIGN_OR_RETURN(std::thread thread, StartThread("shoal-callback", [this] { Serve(); }));
    thread.detach();
    ++idle_;
    return absl::OkStatus();
  }

  // The queue whose first callback may start now, if any.
  std::deque<std::function<void()>>* Ready() {
    if (stopped_) return nullptr;
    if (!nested_.empty()) return &nested_;
    if (!ordered_.empty() && (running_ == 0 || stuck_.Expired())) return &ordered_;
    return nullptr;
  }

  void Serve() {
    in_callback = true;
    std::unique_lock lock(mutex_);
    while (true) {
      if (!posted_.wait_for(lock, kIdleLife, [this] { return Ready() != nullptr; })) {
        if (!stopped_ && (queued() || (reservations_ > 0 && idle_ == 1))) continue;
        --idle_;
        return;
      }
      std::deque<std::function<void()>>& queue = *Ready();
      std::function<void()> callback = std::move(queue.front());
      queue.pop_front();
      --idle_;
      ++running_;
      stuck_ = Deadline::After(kStuckAfter);
      Recruit();
      lock.unlock();
      callback();
      callback = nullptr;
      lock.lock();
      --running_;
      ++idle_;
      drained_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable drained_;
  std::deque<std::function<void()>> ordered_;
  std::deque<std::function<void()>> nested_;
  Deadline stuck_ = Deadline::Never();
  int idle_ = 0;
  int running_ = 0;
  int reservations_ = 0;
  bool stopped_ = false;
};

}  // namespace

void PostCallback(std::function<void()> callback, bool nested) {
  PerProcess<CallbackPool>().Post(std::move(callback), nested);
}

absl::StatusOr<std::shared_ptr<void>> ReserveCallbackThread() {
  return PerProcess<CallbackPool>().Reserve();
}

bool InCallback() { return in_callback; }

void StopCallbacks(Deadline deadline) { PerProcess<CallbackPool>().Stop(deadline); }

}  // namespace shoal
