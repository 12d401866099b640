#ifndef SHOAL_STREAM_STREAM_H_
#define SHOAL_STREAM_STREAM_H_

#include <atomic>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/gpu_index.h"
#include "stream/event.h"
#include "stream/work_queue.h"

namespace shoal {

// A handle to a queue of work that runs in order, and waits for no other stream unless told to.
// Copies name the same queue, and any thread may use them. Work that is queued still runs after
// the last handle has gone. In a forked child, an inherited stream refuses new work.
class Stream {
 public:
  // The default stream, whose work runs at once on the caller's thread.
  Stream() = default;
  explicit Stream(std::shared_ptr<WorkQueue> queue) : queue_(std::move(queue)) {}

  // A new stream that runs on a thread of its own, started by its first work.
  static Stream Host();

  // A new non-blocking CUDA stream. A lower `priority` runs sooner.
  static absl::StatusOr<Stream> Cuda(int gpu, int priority = 0);

  // A cudaStream_t that exists already, and that must outlive the result and the blocks recorded
  // with it. Null is CUDA's default stream.
  static Stream FromCuda(int gpu, CUstream_st* handle);

  // Runs `task` after the earlier work. If it fails, later work still runs, and every later event
  // reports the failure; the default stream returns it from here. On a CUDA stream, `task` and its
  // destructor must call neither CUDA nor Shoal.
  absl::Status Enqueue(Task task) const;

  // Holds later work back until `event` is complete. The caller waits for that, until
  // `deadline`, only on the default stream, or on a CUDA stream for an event of a host one.
  absl::Status Wait(const Event& event, Deadline deadline) const;

  // An event for the work queued so far.
  Event Record() const { return queue_ == nullptr ? Event() : queue_->Record(); }

  bool is_default() const { return queue_ == nullptr; }
  bool inherited() const { return queue_ != nullptr && queue_->inherited(); }

  // For a host stream, kNoGpu and null.
  int gpu() const { return queue_ == nullptr ? kNoGpu : queue_->gpu(); }
  CUstream_st* cuda_handle() const { return queue_ == nullptr ? nullptr : queue_->cuda_handle(); }

  // Equal for handles to the same queue, and unique among the queues that exist.
  const void* id() const { return queue_.get(); }
  bool operator==(const Stream&) const = default;

 private:
  std::shared_ptr<WorkQueue> queue_;
};

// This thread's current stream, of the host or of a GPU. A new thread, and a forked child, start on
// the default ones.
Stream CurrentStream();
Stream CurrentStream(int gpu);

// Makes `stream` this thread's current one for its device, and returns the stream that was.
Stream ExchangeCurrentStream(Stream stream);

// Makes a stream current on this thread for a scope.
class [[nodiscard]] StreamGuard {
 public:
  explicit StreamGuard(Stream stream) : previous_(ExchangeCurrentStream(std::move(stream))) {}
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
  ~StreamGuard() { ExchangeCurrentStream(std::move(previous_)); }

 private:
  Stream previous_;
};

namespace stream_internal {

// Spares other programs the look at a thread's current stream. A thread need see only its own
// store. It is not inline, or each shared library would have its own.
extern constinit std::atomic<bool> ever_exchanged;

std::optional<Event> FindPendingWork();

}  // namespace stream_internal

// An event for the unfinished or failed work of this thread's current host stream, if there is
// any. One atomic load in a process that has never made a stream current.
inline std::optional<Event> PendingWork() {
  if (!stream_internal::ever_exchanged.load(std::memory_order_relaxed)) return std::nullopt;
  return stream_internal::FindPendingWork();
}

}  // namespace shoal

#endif  // SHOAL_STREAM_STREAM_H_
