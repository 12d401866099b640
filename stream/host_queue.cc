#include "stream/host_queue.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>

#include "base/fork.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/thread.h"

namespace shoal {
namespace {

absl::Status InheritedError() {
  return absl::FailedPreconditionError(
      "this stream was made before a fork, and its work runs only in the parent. Make a new "
      "stream in the child");
}

// What the queue, its thread and its events share. Tasks are numbered from 1, and a position is a
// count of tasks. A forked child reads only the atomics, since the mutex may be locked for good.
class HostTimeline final : public Timeline, public std::enable_shared_from_this<HostTimeline> {
 public:
  bool Reached(uint64_t position) const override { return Ended(position) || inherited(); }

  absl::Status Await(uint64_t position, Deadline deadline) const override {
    while (!Ended(position)) {
      if (inherited()) return InheritedError();
      if (deadline.Expired()) {
        return absl::DeadlineExceededError("timed out waiting for a stream's earlier work");
      }
      SHOAL_RETURN_IF_ERROR(CheckInterrupt());
      std::unique_lock lock(mutex_);
      progress_.wait_for(lock, std::min(kWatchInterval, deadline.Remaining()),
                         [&] { return Ended(position); });
    }
    return failed_at_.load(std::memory_order_acquire) <= position ? failure_ : absl::OkStatus();
  }

  absl::Status Push(Task task) {
    if (inherited()) return InheritedError();
    const std::lock_guard lock(mutex_);
    if (queued() == 0) {
      SHOAL_ASSIGN_OR_RETURN(
          std::thread thread,
          StartThread("shoal-stream", [self = shared_from_this()] { self->Run(); }));
      thread.detach();
    }
    tasks_.push_back(std::move(task));
    queued_.fetch_add(1, std::memory_order_relaxed);
    work_.notify_one();
    return absl::OkStatus();
  }

  void Close() {
    if (inherited()) return;
    const std::lock_guard lock(mutex_);
    closed_ = true;
    work_.notify_one();
  }

  uint64_t queued() const { return queued_.load(std::memory_order_relaxed); }
  bool inherited() const { return stamp_.inherited(); }

 private:
  static constexpr uint64_t kNever = std::numeric_limits<uint64_t>::max();

  bool Ended(uint64_t position) const { return ended_.load(std::memory_order_acquire) >= position; }

  void Run() {
    std::unique_lock lock(mutex_);
    for (uint64_t number = 1;; ++number) {
      work_.wait(lock, [&] { return closed_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      absl::Status status = task();
      task = nullptr;
      if (!status.ok() && failed_at_.load(std::memory_order_relaxed) == kNever) {
        failure_ = std::move(status);
        failed_at_.store(number, std::memory_order_release);
      }
      lock.lock();
      ended_.store(number, std::memory_order_release);
      progress_.notify_all();
    }
  }

  const ProcessStamp stamp_;
  std::atomic<uint64_t> queued_{0};
  std::atomic<uint64_t> ended_{0};
  std::atomic<uint64_t> failed_at_{kNever};
  absl::Status failure_;  // Written once, before failed_at_.

  mutable std::mutex mutex_;
  mutable std::condition_variable progress_;
  std::condition_variable work_;
  std::deque<Task> tasks_;
  bool closed_ = false;
};

class HostQueue final : public WorkQueue {
 public:
  ~HostQueue() override { timeline_->Close(); }

  absl::Status Enqueue(Task task) override { return timeline_->Push(std::move(task)); }

  // An event names only work that is queued already, so these waits can't form a cycle.
  absl::Status Wait(const Event& event) override {
    return Enqueue([event] { return event.Synchronize(Deadline::Never()); });
  }

  Event Record() override { return {timeline_, timeline_->queued()}; }
  bool inherited() const override { return timeline_->inherited(); }

 private:
  const std::shared_ptr<HostTimeline> timeline_ = std::make_shared<HostTimeline>();
};

}  // namespace

std::shared_ptr<WorkQueue> MakeHostQueue() { return std::make_shared<HostQueue>(); }

}  // namespace shoal
