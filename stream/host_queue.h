#ifndef SHOAL_STREAM_HOST_QUEUE_H_
#define SHOAL_STREAM_HOST_QUEUE_H_

#include <memory>

#include "stream/work_queue.h"

namespace shoal {

// A queue with a thread of its own, which starts with the first task. Destroying the queue does
// not wait: the thread runs what is left, and ends.
std::shared_ptr<WorkQueue> MakeHostQueue();

}  // namespace shoal

#endif  // SHOAL_STREAM_HOST_QUEUE_H_
