#ifndef SHOAL_BACKEND_WORK_H_
#define SHOAL_BACKEND_WORK_H_

#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "base/fork.h"

namespace shoal {

class Completion;
class Engine;
class Transfer;

// A collective, send or receive that has been started. It goes on by itself, also if every Work
// for it is dropped. Its buffers must stay valid and untouched until it is done; from then on
// Shoal does not touch them, whatever the outcome. Thread-safe, and may outlive its group.
class Work {
 public:
  // Work that has ended already, with `status`.
  static Work Finished(absl::Status status);

  bool done() const;

  // The same, but it only looks: it neither moves a message on, nor says that one is needed.
  bool seen_done() const;

  // Waits until done, for which the group's timeout applies, and returns the outcome.
  absl::Status Wait() const;

  // The same, but DeadlineExceeded after `timeout`. That leaves the work and the group as they
  // were, which done() tells apart from the group's own timeout.
  absl::Status Wait(Duration timeout) const;

  // Calls `callback` with the outcome, on another thread, where it may use the group and wait.
  // A group's callbacks run one at a time, in the order in which their work ends, except that those
  // which a callback registers come straight after it, and may run while it waits for them. If no
  // thread can be started, the group fails, and the callback runs on this one.
  void OnDone(std::function<void(const absl::Status&)> callback) const;

  // The rank whose message a receive got. Valid once it has succeeded.
  int source() const;

  // Runs `release` on another thread once the work is done, apart from all callbacks. This does not
  // count as waiting: see ProcessGroup::Receive.
  void ReleaseWhenDone(std::function<void()> release) const;

 private:
  friend class Engine;

  Work(std::weak_ptr<Engine> engine, std::shared_ptr<Completion> completion, Transfer* transfer)
      : engine_(std::move(engine)), completion_(std::move(completion)), transfer_(transfer) {}

  std::weak_ptr<Engine> engine_;
  std::shared_ptr<Completion> completion_;
  Transfer* transfer_;  // The completion itself, for a send or a receive.
  ProcessStamp stamp_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_WORK_H_
