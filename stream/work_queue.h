#ifndef SHOAL_STREAM_WORK_QUEUE_H_
#define SHOAL_STREAM_WORK_QUEUE_H_

#include <functional>

#include "absl/status/status.h"
#include "base/gpu_index.h"
#include "stream/event.h"

struct CUstream_st;

namespace shoal {

// Work for a stream. It is destroyed on the thread that ran it, before it counts as ended.
using Task = std::function<absl::Status()>;

// What each kind of device implements to be a Stream, whose methods of the same names give the
// contract. Thread-safe.
class WorkQueue {
 public:
  virtual ~WorkQueue() = default;

  virtual absl::Status Enqueue(Task task) = 0;
  virtual absl::Status Wait(const Event& event) = 0;
  virtual Event Record() = 0;

  // True in a child forked since the queue was made, where it runs nothing.
  virtual bool inherited() const = 0;

  virtual int gpu() const { return kNoGpu; }
  virtual CUstream_st* cuda_handle() const { return nullptr; }
};

}  // namespace shoal

#endif  // SHOAL_STREAM_WORK_QUEUE_H_
