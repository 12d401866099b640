#include "backend/sequencer.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "base/thread.h"

namespace shoal {
namespace {

constinit thread_local const void* issuing_for = nullptr;

}  // namespace

// Acquire and release pass the group's state from one holder of the turn to the next.
bool Sequencer::TryBeginTurn() {
  uint32_t idle = 0;
  if (!state_.compare_exchange_strong(idle, kTaken, std::memory_order_acquire)) return false;
  turn_holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  return true;
}

void Sequencer::EndTurn() {
  turn_holder_.store({}, std::memory_order_relaxed);
  if ((state_.fetch_sub(kTaken, std::memory_order_release) & kQueued) == 0) return;
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

absl::Status Sequencer::Enqueue(Task task, std::shared_ptr<Completion> completion) {
  {
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) {
      SHOAL_ASSIGN_OR_RETURN(thread_, StartThread("shoal-sequencer", [this] { Serve(); }));
    }
    Insert({std::move(task), std::move(completion)});
    if (!can_run()) return absl::OkStatus();
  }
  changed_.notify_all();
  return absl::OkStatus();
}

void Sequencer::Insert(Entry entry) {
  const auto position = issuing_for == nullptr
                            ? queue_.end()
                            : std::ranges::find(queue_, issuing_for, &Entry::reserved_for);
  queue_.insert(position, std::move(entry));
  state_.fetch_or(kQueued);
}

void Sequencer::Reserve(const void* owner) {
  const std::lock_guard lock(mutex_);
  if (!reservations_ended_) Insert({.reserved_for = owner});
}

void Sequencer::Release(const void* owner) {
  const std::lock_guard lock(mutex_);
  Remove([owner](const void* other) { return other == owner; });
}

void Sequencer::EndReservations() {
  const std::lock_guard lock(mutex_);
  reservations_ended_ = true;
  Remove([](const void* owner) { return owner != nullptr; });
}

void Sequencer::Remove(absl::FunctionRef<bool(const void* owner)> matches) {
  std::erase_if(queue_, [&](const Entry& entry) { return matches(entry.reserved_for); });
  if (queue_.empty()) state_.fetch_and(~kQueued);
  changed_.notify_all();
}

void Sequencer::IssueFor(const void* owner, absl::FunctionRef<void()> body) {
  const absl::Cleanup restore = [outer = std::exchange(issuing_for, owner)] {
    issuing_for = outer;
  };
  body();
}

void Sequencer::Help(const Completion& completion) {
  std::unique_lock lock(mutex_);
  while (!completion.done() && can_run()) RunFirst(lock);
  if (!queue_.empty()) changed_.notify_all();
}

bool Sequencer::HasTurnOnThisThread() {
  return turn_holder_.load(std::memory_order_relaxed) == std::this_thread::get_id();
}

void Sequencer::Stop() {
  EndReservations();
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
  state_.store(queue_.empty() ? kTaken : kTaken | kQueued);
  turn_holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  lock.unlock();
  absl::Status status = entry.task();
  entry.task = nullptr;
  lock.lock();
  // The turn is free by the time a waiter wakes, so its next blocking call need not queue.
  turn_holder_.store({}, std::memory_order_relaxed);
  state_.fetch_sub(kTaken);
  entry.completion->Finish(std::move(status));
  if (queue_.empty() && leaving_ > 0) changed_.notify_all();
}

void Sequencer::Serve() {
  std::unique_lock lock(mutex_);
  const auto dismissed = [this] { return thread_.get_id() != std::this_thread::get_id(); };
  while (true) {
    changed_.wait(lock, [&] { return queue_.empty() ? dismissed() : can_run(); });
    if (queue_.empty()) return;
    RunFirst(lock);
  }
}

}  // namespace shoal
