// The threads on which completion callbacks run, away from every lock and stream.
//
// Each group has a queue of its own, whose callbacks run one at a time and never overtake each
// other, so that those which issue collectives do so in the same order on every rank.
//
// A callback may wait for a callback that it registered itself, which therefore can't queue behind
// it. Such a callback is "nested": it runs on another thread, while its parent may still be
// running, and before every callback that was queued behind its parent.

#ifndef SHOAL_BASE_CALLBACKS_H_
#define SHOAL_BASE_CALLBACKS_H_

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/fork.h"

namespace shoal {

// Thread-safe. Callbacks that were registered still run after the queue is destroyed. A forked
// child may destroy its parent's queue, but not use it.
class CallbackQueue {
 public:
  // Where a callback goes in the queue.
  enum class Order : uint8_t {
    // For a message, which may end at any time: at the back once it is ready. It does not wait for
    // callbacks that are not ready yet.
    kAnyTime,
    // For a collective: at the back once it is ready, or at once if it is nested.
    kAsReady,
    // At the back at once, so that callbacks run in the order of their registration.
    kAsRegistered,
  };

  // A callback that has been registered. It must be posted, once.
  struct Entry;
  using Handle = std::shared_ptr<Entry>;

  CallbackQueue();
  CallbackQueue(CallbackQueue&&) = default;
  CallbackQueue& operator=(CallbackQueue&&) = delete;
  ~CallbackQueue();

  // Fails if no thread can be started for the callback, which Post could not report.
  absl::StatusOr<Handle> Register(Order order) const;

  // The same, but never nested, for a callback that nobody waits for.
  absl::StatusOr<Handle> RegisterApart() const;

  // Makes the entry ready. A thread of the queue runs `callback`, and then destroys it. This never
  // blocks, so it may be called under a lock.
  static void Post(const Handle& entry, std::function<void()> callback);

  // For a callback that is about to wait for `entry`, which may be queued behind it: makes `entry`
  // one of its nested callbacks. Elsewhere it does nothing.
  static void Adopt(const Handle& entry);

  // Whether a callback that the caller registered now would have no other to wait for.
  bool IsIdle() const;

  // For a callback that is about to tell others that it has ended: IsIdle no longer counts it.
  static void WindUp();

  struct State;

 private:
  std::shared_ptr<State> state_;
  ProcessStamp stamp_;
};

// Whether the calling thread is running a callback.
bool InCallback();

// Waits until no callback of any queue is running or able to start, unless it is interrupted. With
// `stop`, callbacks that become ready later are neither run nor destroyed: that is for a process
// whose interpreter is about to go.
absl::Status DrainCallbacks(bool stop, Deadline deadline = Deadline::Never());
bool CallbacksStopped();

// The rest is for programs written against version 0.1.0, which had one queue for the process.

// A `nested` callback waits for no other. If no thread can be started, it runs on this one.
void PostCallback(std::function<void()> callback, bool nested);

// Keeps a thread ready for PostCallback, until the result is dropped.
absl::StatusOr<std::shared_ptr<void>> ReserveCallbackThread();

inline void StopCallbacks(Deadline deadline) {
  DrainCallbacks(/*stop=*/true, deadline).IgnoreError();
}

}  // namespace shoal

#endif  // SHOAL_BASE_CALLBACKS_H_
