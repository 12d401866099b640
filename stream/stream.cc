#include "stream/stream.h"

#include <map>

#include "base/status.h"
#include "stream/cuda_queue.h"
#include "stream/host_queue.h"

namespace shoal {
namespace {

using stream_internal::ever_exchanged;

thread_local Stream current;

// Holds no default stream, so that a thread that ends outside any guard has nothing to release.
thread_local std::map<int, Stream> current_on_gpus;

bool Succeeded(const Event& event) {
  return event.Query() && event.Synchronize(Deadline::Never()).ok();
}

}  // namespace

Stream Stream::Host() { return Stream(MakeHostQueue()); }

absl::StatusOr<Stream> Stream::Cuda(int gpu, int priority) {
  SHOAL_ASSIGN_OR_RETURN(std::shared_ptr<WorkQueue> queue, MakeCudaQueue(gpu, priority));
  return Stream(std::move(queue));
}

Stream Stream::FromCuda(int gpu, CUstream_st* handle) { return Stream(FindCudaQueue(gpu, handle)); }

absl::Status Stream::Enqueue(Task task) const {
  return is_default() ? task() : queue_->Enqueue(std::move(task));
}

absl::Status Stream::Wait(const Event& event, Deadline deadline) const {
  if (gpu() != kNoGpu && event.cuda_handle() != nullptr) return queue_->Wait(event);
  // CUDA forbids a task on its stream to wait for what may depend on other work of the GPU.
  if (is_default() || gpu() != kNoGpu) return event.Synchronize(deadline);
  return Succeeded(event) ? absl::OkStatus() : queue_->Wait(event);
}

Stream CurrentStream() {
  if (!ever_exchanged.load(std::memory_order_relaxed) || current.inherited()) return {};
  return current;
}

Stream CurrentStream(int gpu) {
  if (gpu == kNoGpu) return CurrentStream();
  const auto set = current_on_gpus.find(gpu);
  if (set != current_on_gpus.end() && !set->second.inherited()) return set->second;
  return Stream::FromCuda(gpu, nullptr);
}

Stream ExchangeCurrentStream(Stream stream) {
  if (const int gpu = stream.gpu(); gpu != kNoGpu) {
    Stream previous = CurrentStream(gpu);
    current_on_gpus.erase(gpu);
    if (stream.cuda_handle() != nullptr) current_on_gpus.emplace(gpu, std::move(stream));
    return previous;
  }
  ever_exchanged.store(true, std::memory_order_relaxed);
  return std::exchange(current, std::move(stream));
}

constinit std::atomic<bool> stream_internal::ever_exchanged{false};

std::optional<Event> stream_internal::FindPendingWork() {
  Event event = CurrentStream().Record();
  if (Succeeded(event)) return std::nullopt;
  return event;
}

}  // namespace shoal
