#ifndef SHOAL_BASE_COMPLETION_H_
#define SHOAL_BASE_COMPLETION_H_

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "base/deadline.h"

namespace shoal {

// The outcome of something that ends once, on any thread. Thread-safe. Whoever calls Finish must
// keep the object alive until that returns.
class Completion {
 public:
  // Runs none of a user's code, so it may be called under a lock.
  void Finish(absl::Status status);

  bool done() const { return done_.load(std::memory_order_acquire); }

  // Valid once done.
  const absl::Status& status() const { return status_; }

  // OK once done, whatever the outcome. Otherwise DeadlineExceeded, or Cancelled by an interrupt.
  absl::Status Await(Deadline deadline);

  // For an end that is known to be near, as after an abort.
  void AwaitUninterruptibly();

  // Runs `hook` once done: at once, or else inside Finish. It must not block or take a group's
  // locks, so anything longer belongs on a CallbackQueue.
  void Then(std::function<void()> hook);

 private:
  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<bool> done_{false};
  absl::Status status_;
  std::vector<std::function<void()>> hooks_;
};

}  // namespace shoal

#endif  // SHOAL_BASE_COMPLETION_H_
