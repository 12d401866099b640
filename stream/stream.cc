#include "stream/stream.h"

#include <atomic>

#include "stream/host_queue.h"

namespace shoal {
namespace {

// Spares other programs the set-up of `current`. A thread needs to see only its own store.
constinit std::atomic<bool> ever_exchanged{false};
thread_local Stream current;

bool Succeeded(const Event& event) {
  return event.Query() && event.Synchronize(Deadline::Never()).ok();
}

}  // namespace

Stream Stream::Host() { return Stream(MakeHostQueue()); }

absl::Status Stream::Enqueue(Task task) const {
  return is_default() ? task() : queue_->Enqueue(std::move(task));
}

absl::Status Stream::Wait(const Event& event, Deadline deadline) const {
  if (is_default()) return event.Synchronize(deadline);
  return Succeeded(event) ? absl::OkStatus() : queue_->Wait(event);
}

Stream CurrentStream() {
  if (!ever_exchanged.load(std::memory_order_relaxed) || current.inherited()) return {};
  return current;
}

Stream ExchangeCurrentStream(Stream stream) {
  ever_exchanged.store(true, std::memory_order_relaxed);
  return std::exchange(current, std::move(stream));
}

std::optional<Event> PendingWork() {
  Event event = CurrentStream().Record();
  if (Succeeded(event)) return std::nullopt;
  return event;
}

}  // namespace shoal
