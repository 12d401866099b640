// Queues of work that runs in order, on the host or on a GPU.

#ifndef SHOAL_STREAM_H_
#define SHOAL_STREAM_H_

#include <cstddef>
#include <functional>
#include <memory>

#include "shoal/status.h"

// What cudaStream_t and cudaEvent_t point to.
struct CUstream_st;
struct CUevent_st;

namespace SHOAL_API_NAMESPACE {

// A GPU is named by CUDA's index for it in this process. This stands for the host.
inline constexpr int kNoGpu = -1;

// A point in a stream, complete once all the work queued before it has ended. A cheap value that
// any thread may use, and that may outlive its stream.
class Event {
 public:
  // Complete from the start.
  Event() = default;

  // True if Synchronize would not wait.
  bool Query() const;

  // Waits until the event is complete, and returns the first failure of the work before it.
  Status Synchronize(Duration timeout) const;

  // The cudaEvent_t behind an event of a CUDA stream, valid while this lives. Otherwise null.
  CUevent_st* cuda_handle() const;

 private:
  friend struct Access;
  struct Impl;

  std::shared_ptr<const Impl> impl_;
};

// A handle to a queue of work that runs in order, and waits for no other stream unless told to.
// Copies name the same queue, and any thread may use them. Work that is queued still runs after
// the last handle has gone. In a forked child, an inherited stream refuses new work.
class Stream {
 public:
  // The default stream, whose work runs at once on the caller's thread.
  Stream() = default;

  // A new stream that runs on a thread of its own, started by its first work.
  static Stream Host();

  // A new non-blocking CUDA stream. A lower `priority` runs sooner.
  static StatusOr<Stream> Cuda(int gpu, int priority = 0);

  // A cudaStream_t that exists already, and that must outlive the result and the blocks recorded
  // with it. Null is CUDA's default stream.
  static Stream FromCuda(int gpu, CUstream_st* handle);

  // Runs `task` after the earlier work. If it fails, later work still runs, and every later event
  // reports the failure; the default stream returns it from here. On a CUDA stream, `task` and its
  // destructor must call neither CUDA nor Shoal.
  Status Enqueue(std::function<Status()> task) const;

  // Holds later work back until `event` is complete. The caller waits for that, for `timeout` at
  // most, only on the default stream, or on a CUDA stream for an event of a host one.
  Status Wait(const Event& event, Duration timeout) const;

  // An event for the work queued so far.
  Event Record() const;

  bool is_default() const;

  // For a host stream, kNoGpu and null.
  int gpu() const;
  CUstream_st* cuda_handle() const;

  bool operator==(const Stream& other) const;

 private:
  friend struct Access;
  struct Impl;

  std::shared_ptr<const Impl> impl_;
};

// This thread's current stream, of the host or of a GPU. A new thread, and a forked child, start on
// the default ones.
Stream CurrentStream(int gpu = kNoGpu);

// Makes a stream current on this thread, for its device, until the end of the scope.
class [[nodiscard]] StreamGuard {
 public:
  explicit StreamGuard(const Stream& stream);
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
  ~StreamGuard();

 private:
  Stream previous_;
};

// Queues a copy between ranges that do not overlap. With a CUDA stream either may be on a GPU, and
// CUDA makes the caller wait if one is host memory that is not pinned.
Status Copy(void* destination, const void* source, size_t bytes, const Stream& stream);

}  // namespace SHOAL_API_NAMESPACE

#endif  // SHOAL_STREAM_H_
