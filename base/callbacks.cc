#include "base/callbacks.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

#include "base/deadline.h"
#include "base/fork.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/thread.h"

namespace shoal {
namespace {

using Handle = CallbackQueue::Handle;
using Order = CallbackQueue::Order;

// A thread exits when its queue has had nothing registered for this long, or has been destroyed.
constexpr Duration kIdleLife = std::chrono::seconds(1);

// The callbacks that one running callback has registered, or those of no callback.
struct Level {
  std::deque<Handle> in_order;  // The first holds back the rest until it is ready.
  std::deque<Handle> any_time;  // All are ready.
  bool winding_up = false;
};

// One mutex guards every queue, as it is held only to move a pointer or to start a thread.
struct AllQueues {
  std::mutex mutex;
  std::condition_variable drained;
  std::list<CallbackQueue::State*> served;  // Once for each thread.
  uint64_t posts = 0;
  bool stopped = false;
};

// What the calling thread is running, if it is a queue's.
struct Running {
  ProcessStamp stamp;
  std::shared_ptr<CallbackQueue::State> queue;
  std::shared_ptr<Level> level;
  std::shared_ptr<CallbackQueue::State> for_other_queues;
};
constinit thread_local Running* running = nullptr;

}  // namespace

struct CallbackQueue::Entry {
  std::shared_ptr<State> queue;
  std::weak_ptr<Level> level;  // Expired once the callback that registered this has returned.
  Order order;
  bool queued = false;
  uint64_t posted_as = 0;  // From 1, once it is ready.
  std::function<void()> callback;
};

struct CallbackQueue::State {
  // The list whose first callback may start now, if any. Only the innermost level's may.
  std::deque<Handle>* Startable() {
    Level& level = *levels.back();
    const uint64_t first = level.in_order.empty() ? 0 : level.in_order.front()->posted_as;
    if (level.any_time.empty()) return first == 0 ? nullptr : &level.in_order;
    return first != 0 && first < level.any_time.front()->posted_as ? &level.in_order
                                                                   : &level.any_time;
  }

  // When a callback returns, its nested callbacks take its place.
  void Leave(const std::shared_ptr<Level>& level) {
    const auto at = std::ranges::find(levels, level);
    Level& outer = **std::prev(at);
    outer.in_order.insert(outer.in_order.begin(), level->in_order.begin(), level->in_order.end());
    outer.any_time.insert(outer.any_time.end(), level->any_time.begin(), level->any_time.end());
    levels.erase(at);
  }

  // The outermost level, and then one for each running callback.
  std::list<std::shared_ptr<Level>> levels = {std::make_shared<Level>()};
  std::condition_variable changed;
  int threads = 0;
  int64_t not_started = 0;
  bool private_to_a_thread = false;
  bool abandoned = false;  // Its owner is gone.
};

namespace {

// Needs the mutex.
void Abandon(CallbackQueue::State& queue) {
  queue.abandoned = true;
  queue.changed.notify_all();
}

void ServeQueue(const std::shared_ptr<CallbackQueue::State>& queue) {
  auto& all = PerProcess<AllQueues>();
  Running current = {.queue = queue};
  std::unique_lock lock(all.mutex);
  const auto can_start = [&] { return !all.stopped && queue->Startable() != nullptr; };
  const auto unneeded = [&] { return queue->abandoned && queue->not_started == 0; };
  while (true) {
    queue->changed.wait_for(lock, kIdleLife, [&] { return can_start() || unneeded(); });
    if (!can_start()) {
      if (queue->not_started > 0 && !all.stopped) continue;
      // The threads that stay are enough for the callbacks that are running.
      --queue->threads;
      all.served.erase(std::ranges::find(all.served, queue.get()));
      if (current.for_other_queues != nullptr) Abandon(*current.for_other_queues);
      return;
    }
    std::deque<Handle>& list = *queue->Startable();
    std::function<void()> callback = std::exchange(list.front()->callback, nullptr);
    list.pop_front();
    --queue->not_started;
    current.level = queue->levels.emplace_back(std::make_shared<Level>());
    lock.unlock();
    running = &current;
    callback();
    callback = nullptr;
    running = nullptr;
    lock.lock();
    queue->Leave(std::exchange(current.level, nullptr));
    all.drained.notify_all();
  }
}

// A level can run once there is a thread for it, and one for each level around it. Needs the mutex.
absl::Status EnsureThreads(const std::shared_ptr<CallbackQueue::State>& queue,
                           const std::shared_ptr<Level>& level) {
  const auto depth = std::distance(queue->levels.begin(), std::ranges::find(queue->levels, level));
  while (queue->threads <= depth) {
    SHOAL_ASSIGN_OR_RETURN(std::thread thread,
                           StartThread("shoal-callback", [queue] { ServeQueue(queue); }));
    thread.detach();
    ++queue->threads;
    PerProcess<AllQueues>().served.push_back(queue.get());
  }
  return absl::OkStatus();
}

struct Destination {
  std::shared_ptr<CallbackQueue::State> queue;
  std::shared_ptr<Level> level;
  bool nested = false;
};

// Two groups' callbacks may each wait for one that they registered with the other group. So those
// go to neither group's queue, but to one that belongs to the registering thread. Needs the mutex.
Destination DestinationFor(const std::shared_ptr<CallbackQueue::State>& queue) {
  if (!InCallback()) return {queue, queue->levels.front()};
  if (running->queue == queue || running->queue->private_to_a_thread) {
    return {running->queue, running->level, running->queue == queue};
  }
  std::shared_ptr<CallbackQueue::State>& own = running->for_other_queues;
  if (own == nullptr) own = std::make_shared<CallbackQueue::State>();
  own->private_to_a_thread = true;
  return {own, own->levels.front()};
}

absl::StatusOr<Handle> RegisterAt(const Destination& at, Order order) {
  SHOAL_RETURN_IF_ERROR(EnsureThreads(at.queue, at.level));
  const bool at_once = order == Order::kAsRegistered || (order == Order::kAsReady && at.nested);
  auto entry = std::make_shared<CallbackQueue::Entry>(CallbackQueue::Entry{
      .queue = at.queue, .level = at.level, .order = order, .queued = at_once});
  if (at_once) at.level->in_order.push_back(entry);
  ++at.queue->not_started;
  return entry;
}

}  // namespace

CallbackQueue::CallbackQueue() : state_(std::make_shared<State>()) {}

CallbackQueue::~CallbackQueue() {
  if (state_ == nullptr || stamp_.inherited()) return;
  const std::lock_guard lock(PerProcess<AllQueues>().mutex);
  Abandon(*state_);
}

absl::StatusOr<Handle> CallbackQueue::Register(Order order) const {
  const std::lock_guard lock(PerProcess<AllQueues>().mutex);
  return RegisterAt(DestinationFor(state_), order);
}

absl::StatusOr<Handle> CallbackQueue::RegisterApart() const {
  const std::lock_guard lock(PerProcess<AllQueues>().mutex);
  return RegisterAt({state_, state_->levels.front()}, Order::kAnyTime);
}

void CallbackQueue::Post(const Handle& entry, std::function<void()> callback) {
  auto& all = PerProcess<AllQueues>();
  const std::lock_guard lock(all.mutex);
  entry->callback = std::move(callback);
  entry->posted_as = ++all.posts;
  if (!std::exchange(entry->queued, true)) {
    std::shared_ptr<Level> level = entry->level.lock();
    if (level == nullptr) level = entry->queue->levels.front();
    // A thread's own queue serves several groups, so what waits there may be waiting for this.
    const bool any_time = entry->order == Order::kAnyTime || entry->queue->private_to_a_thread;
    (any_time ? level->any_time : level->in_order).push_back(entry);
  }
  entry->queue->changed.notify_one();
}

void CallbackQueue::Adopt(const Handle& entry) {
  if (!InCallback() || running->queue != entry->queue) return;
  const std::lock_guard lock(PerProcess<AllQueues>().mutex);
  if (!EnsureThreads(running->queue, running->level).ok()) return;
  entry->level = running->level;
  for (const std::shared_ptr<Level>& outer : running->queue->levels) {
    if (outer == running->level) break;
    if (std::erase(outer->in_order, entry) > 0) running->level->in_order.push_back(entry);
    if (std::erase(outer->any_time, entry) > 0) running->level->any_time.push_back(entry);
  }
  entry->queue->changed.notify_one();
}

bool CallbackQueue::IsIdle() const {
  const std::lock_guard lock(PerProcess<AllQueues>().mutex);
  const Destination at = DestinationFor(state_);
  const auto& levels = at.queue->levels;
  return std::all_of(std::ranges::find(levels, at.level), levels.end(), [&](const auto& level) {
    return level->in_order.empty() && (level == at.level || level->winding_up);
  });
}

void CallbackQueue::WindUp() {
  if (!InCallback()) return;
  const std::lock_guard lock(PerProcess<AllQueues>().mutex);
  running->level->winding_up = true;
}

bool InCallback() { return running != nullptr && !running->stamp.inherited(); }

absl::Status DrainCallbacks(bool stop, Deadline deadline) {
  auto& all = PerProcess<AllQueues>();
  const auto drained = [&] {
    return all.stopped || std::ranges::all_of(all.served, [](CallbackQueue::State* queue) {
             return queue->levels.size() == 1 && queue->Startable() == nullptr;
           });
  };
  absl::Status status;
  std::unique_lock lock(all.mutex);
  while (status.ok() && !InCallback() && !deadline.Expired() &&
         !all.drained.wait_for(lock, kWatchInterval, drained)) {
    lock.unlock();
    status = CheckInterrupt();
    lock.lock();
  }
  all.stopped |= stop;
  return status;
}

bool CallbacksStopped() {
  auto& all = PerProcess<AllQueues>();
  const std::lock_guard lock(all.mutex);
  return all.stopped;
}

void PostCallback(std::function<void()> callback, bool nested) {
  const absl::StatusOr<Handle> entry =
      nested ? CallbackQueue().RegisterApart() : PerProcess<CallbackQueue>().RegisterApart();
  entry.ok() ? CallbackQueue::Post(*entry, std::move(callback)) : callback();
}

absl::StatusOr<std::shared_ptr<void>> ReserveCallbackThread() {
  // A queue keeps its thread for as long as an entry is still to be posted.
  SHOAL_ASSIGN_OR_RETURN(const Handle entry, PerProcess<CallbackQueue>().RegisterApart());
  return std::shared_ptr<void>(entry.get(), [entry, stamp = ProcessStamp()](void*) {
    if (!stamp.inherited()) CallbackQueue::Post(entry, [] {});
  });
}

}  // namespace shoal
