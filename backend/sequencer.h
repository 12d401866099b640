#ifndef SHOAL_BACKEND_SEQUENCER_H_
#define SHOAL_BACKEND_SEQUENCER_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/completion.h"

namespace shoal {

// Runs a group's tasks one at a time, in the order issued. Whoever runs one holds "the turn": a
// blocking caller that finds nothing ahead of it, a thread that waits for a queued task, or else
// the sequencer's own thread. So handing work to another thread is the last resort. Thread-safe.
class Sequencer {
 public:
  using Task = std::function<absl::Status()>;

  Sequencer() = default;
  Sequencer(const Sequencer&) = delete;
  Sequencer& operator=(const Sequencer&) = delete;
  ~Sequencer() { Stop(); }

  // Takes the turn if nothing is running or queued. The caller must then call EndTurn.
  bool TryBeginTurn();
  void EndTurn();

  // Queues `task`, which is destroyed before `completion` gets its result. An error means that
  // no thread could be started for it, and that it is not queued.
  absl::Status Enqueue(Task task, std::shared_ptr<Completion> completion);

  // Queues a placeholder for `owner`. Nothing behind it runs until it is released, and what a
  // thread queues inside IssueFor(owner) goes just in front of it. Reservation wraps these three.
  void Reserve(const void* owner);
  void Release(const void* owner);
  static void IssueFor(const void* owner, absl::FunctionRef<void()> body);

  // Releases every placeholder, and ignores later ones: for a group whose calls can only fail.
  void EndReservations();

  // Runs queued tasks on this thread until `completion` is done or another thread has the turn.
  void Help(const Completion& completion);

  // True in a signal handler that has interrupted this thread's own task.
  bool HasTurnOnThisThread();

  // Lets the thread finish what is queued, and joins it. A later Enqueue starts another.
  void Stop();

 private:
  struct Entry {
    Task task;
    std::shared_ptr<Completion> completion;
    const void* reserved_for = nullptr;  // Set in a placeholder, which has nothing else.
  };

  // The bits of `state_`, which lets a blocking call take and end its turn without the mutex.
  // kQueued changes only under the mutex, and while it is set the turn is taken only under it too.
  static constexpr uint32_t kTaken = 1;
  static constexpr uint32_t kQueued = 2;

  bool turn_is_free() const { return (state_.load() & kTaken) == 0; }
  bool can_run() const { return turn_is_free() && !queue_.empty() && queue_.front().task; }
  void Insert(Entry entry);
  void Remove(absl::FunctionRef<bool(const void* owner)> matches);
  void RunFirst(std::unique_lock<std::mutex>& lock);
  void Serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> queue_;
  std::atomic<uint32_t> state_{0};
  std::atomic<std::thread::id> turn_holder_;
  std::thread thread_;  // Serves for as long as it is named here.
  int leaving_ = 0;     // Threads that Stop is waiting for.
  bool reservations_ended_ = false;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_SEQUENCER_H_
