#include "backend/sequencer.h"

#include <utility>

#include "base/status.h"
#include "base/thread.h"

namespace shoal {

bool Sequencer::TryBeginTurn() {
  const std::lock_guard lock(mutex_);
  if (!turn_is_free() || !queue_.empty()) return false;
  turn_holder_ = std::this_thread::get_id();
  return true;
}

void Sequencer::EndTurn() {
  const std::lock_guard lock(mutex_);
  turn_holder_ = {};
  if (!queue_.empty()) changed_.notify_all();
}

absl::Status Sequencer::Enqueue(Task task, std::shared_ptr<Completion> completion) {
  {
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) {
      SHOAL_ASSIGN_OR_RETURN(thread_, StartThread("shoal-sequencer", [this] { Serve(); }));
    }
    queue_.push_back({std::move(task), std::move(completion)});
    if (!turn_is_free()) return absl::OkStatus();
  }
  changed_.notify_all();
  return absl::OkStatus();
}

void Sequencer::Help(const Completion& completion) {
  std::unique_lock lock(mutex_);
  while (!completion.done() && turn_is_free() && !queue_.empty()) RunFirst(lock);
  if (!queue_.empty()) changed_.notify_all();
}

bool Sequencer::HasTurnOnThisThread() {
  const std::lock_guard lock(mutex_);
  return turn_holder_ == std::this_thread::get_id();
}

void Sequencer::Stop() {
  std::unique_lock lock(mutex_);
  if (!thread_.joinable()) return;
  std::thread thread = std::move(thread_);
  ++leaving_;
  changed_.notify_all();
  lock.unlock();
  thread.join();
  lock.lock();
  --leaving_;
}

void Sequencer::RunFirst(std::unique_lock<std::mutex>& lock) {
  Entry entry = std::move(queue_.front());
  queue_.pop_front();
  turn_holder_ = std::this_thread::get_id();
  lock.unlock();
  absl::Status status = entry.task();
  entry.task = nullptr;
  lock.lock();
  // The turn is free by the time a waiter wakes, so its next blocking call need not queue.
  turn_holder_ = {};
  entry.completion->Finish(std::move(status));
  if (queue_.empty() && leaving_ > 0) changed_.notify_all();
}

void Sequencer::Serve() {
  std::unique_lock lock(mutex_);
  const auto dismissed = [this] { return thread_.get_id() != std::this_thread::get_id(); };
  while (true) {
    changed_.wait(lock, [&] { return queue_.empty() ? dismissed() : turn_is_free(); });
    if (queue_.empty()) return;
    RunFirst(lock);
  }
}

}  // namespace shoal
