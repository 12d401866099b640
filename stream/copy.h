#ifndef SHOAL_STREAM_COPY_H_
#define SHOAL_STREAM_COPY_H_

#include <cstddef>

#include "absl/status/status.h"
#include "stream/stream.h"

namespace shoal {

// Queues a copy between ranges that do not overlap. With a CUDA stream either may be on a GPU, and
// CUDA makes the caller wait if one is host memory that is not pinned.
absl::Status Copy(void* destination, const void* source, size_t bytes, const Stream& stream);

}  // namespace shoal

#endif  // SHOAL_STREAM_COPY_H_
