#ifndef SHOAL_BASE_COMPLETION_H_
#define SHOAL_BASE_COMPLETION_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "base/callbacks.h"
#include "base/deadline.h"

namespace shoal {

// The outcome of something that ends once, on any thread. Thread-safe. Whoever calls Finish must
// keep the object alive until that returns.
class Completion {
 public:
  // Runs none of a user's code, so it may be called under a lock.
  void Finish(absl::Status status);

  bool done() const { return state_.load(std::memory_order_acquire) == State::kDone; }

  // Valid once done.
  const absl::Status& status() const { return status_; }

  // OK once done, whatever the outcome. Otherwise DeadlineExceeded, or Cancelled by an interrupt.
  absl::Status Await(Deadline deadline);

  // For an end that is known to be near, as after an abort.
  void AwaitUninterruptibly();

  // Runs `hook` once done: at once, or else inside Finish. It must not block or take a group's
  // locks, so anything longer belongs on a CallbackQueue.
  void AddHook(std::function<void()> hook);

  // Passes `callback` to PostCallback, once done.
  void Then(std::function<void()> callback);

 private:
  // Finish takes the mutex only if somebody has slept or left a hook.
  enum class State : uint8_t { kPending, kWatched, kDone };

  [[nodiscard]] std::unique_lock<std::mutex> Watch();

  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<State> state_{State::kPending};
  absl::Status status_;
  std::vector<std::function<void()>> hooks_;
};

}  // namespace shoal

#endif  // SHOAL_BASE_COMPLETION_H_
