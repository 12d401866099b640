#include "rendezvous/threaded_store.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/interrupt.h"
#include "base/thread.h"

namespace shoal {
namespace {

// Longer than a joining rank sleeps between polls.
constexpr Duration kIdleThreadLife = std::chrono::seconds(1);

}  // namespace

struct ThreadedStore::Request {
  std::function<Answer(Store&)> call;
  std::optional<Answer> answer;
};

struct ThreadedStore::Queue {
  void Serve() {
    std::unique_lock lock(mutex);
    const auto woken = [this] { return closed || !waiting.empty(); };
    while (posted.wait_for(lock, kIdleThreadLife, woken) && !closed) {
      const std::shared_ptr<Request> request = waiting.front();
      waiting.pop_front();
      in_call = true;
      lock.unlock();
      Answer answer = request->call(*store);
      lock.lock();
      in_call = false;
      request->answer = std::move(answer);
      answered.notify_all();
    }
    served = false;
  }

  std::unique_ptr<Store> store;
  std::mutex mutex;
  std::condition_variable posted;
  std::condition_variable answered;
  std::deque<std::shared_ptr<Request>> waiting;
  bool served = false;  // A thread will take what is posted.
  bool in_call = false;
  bool closed = false;
};

ThreadedStore::ThreadedStore(std::unique_ptr<Store> store, Duration timeout)
    : queue_(std::make_shared<Queue>()), timeout_(timeout) {
  queue_->store = std::move(store);
}

ThreadedStore::~ThreadedStore() {
  std::unique_lock lock(queue_->mutex);
  queue_->closed = true;
  queue_->posted.notify_one();
  if (queue_->in_call) thread_.detach();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

absl::Status ThreadedStore::Set(const std::string& key, const std::string& value) {
  return SetWithin(key, value, timeout_);
}

ThreadedStore::Answer ThreadedStore::Find(const std::string& key) {
  return FindWithin(key, timeout_);
}

absl::Status ThreadedStore::SetWithin(const std::string& key, const std::string& value,
                                      Duration timeout) {
  const auto set = [key, value](Store& store) -> Answer {
    const absl::Status status = store.Set(key, value);
    return status.ok() ? Answer(std::nullopt) : status;
  };
  return Call(set, timeout).status();
}

ThreadedStore::Answer ThreadedStore::FindWithin(const std::string& key, Duration timeout) {
  return Call([key](Store& store) { return store.Find(key); }, timeout);
}

ThreadedStore::Answer ThreadedStore::Call(std::function<Answer(Store&)> call, Duration timeout) {
  const Deadline deadline = Deadline::After(timeout);
  std::unique_lock lock(queue_->mutex);
  if (!queue_->served) {
    if (thread_.joinable()) thread_.join();
    auto thread = StartThread("shoal-store", [queue = queue_] { queue->Serve(); });
    // A rank that can start no thread must still be able to tell its peers so.
    if (!thread.ok()) return call(*queue_->store);
    thread_ = *std::move(thread);
    queue_->served = true;
  }
  const auto request = std::make_shared<Request>();
  request->call = std::move(call);
  queue_->waiting.push_back(request);
  queue_->posted.notify_one();

  absl::Status failure;
  while (!queue_->answered.wait_for(lock, kWatchInterval,
                                    [&] { return request->answer.has_value(); })) {
    lock.unlock();
    failure = CheckInterrupt();
    lock.lock();
    if (failure.ok() && !request->answer && deadline.Expired()) {
      failure = absl::DeadlineExceededError(
          "the store failed: timed out waiting for its answer. Its host may be stopped or cut off");
    }
    if (failure.ok()) continue;
    std::erase(queue_->waiting, request);
    return failure;
  }
  return *std::move(request->answer);
}

}  // namespace shoal
