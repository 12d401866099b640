// Shoal's C++ API for buffers in GPU memory. It has not run on a GPU: see docs/gpu.md.
//
//   auto group = shoal::CudaGroup::Create(**store, rank, size, gpu);
//   shoal::StreamGuard guard(shoal::Stream::FromCuda(gpu, stream));
//   absl::Status status = (*group)->Run(shoal::AllReduce({pointer, count}));

#ifndef SHOAL_BACKEND_CUDA_CUDA_GROUP_H_
#define SHOAL_BACKEND_CUDA_CUDA_GROUP_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "backend/process_group.h"
#include "collectives/message.h"
#include "stream/stream.h"

namespace shoal {

class CudaEngine;

// One rank's membership of a group in which each rank has a GPU, or shares one. Thread-safe.
//
// Calls run in order on a stream of the group's own, after the work that the caller's current
// stream has. The host waits until every rank has made the same call, but not for the GPU, unless
// the call is staged through host memory. Shoal's blocks are recorded, and may be dropped at once.
// Failures are as for a ProcessGroup, but queued work meets them later: trust an output only after
// a Synchronize that succeeds.
class CudaGroup {
 public:
  static absl::StatusOr<std::unique_ptr<CudaGroup>> Create(Store& store, int rank, int size,
                                                           int gpu,
                                                           const GroupOptions& options = {});

  CudaGroup(const CudaGroup&) = delete;
  CudaGroup& operator=(const CudaGroup&) = delete;

  // Gives queued work two seconds, and aborts the rest.
  ~CudaGroup();

  // Queues a collective. Synchronizing with the event also reports the group's failure.
  absl::StatusOr<Event> Start(const Collective& collective);

  // The same, and the current stream's later work waits for it.
  absl::Status Run(const Collective& collective);

  // Queues messages that progress together. They match in order within a pair of ranks. The host
  // waits until the sends for `receives` have been made.
  absl::StatusOr<Event> Exchange(absl::Span<const Message> sends,
                                 absl::Span<const Message> receives);

  // Waits for all queued work, and returns the group's failure.
  absl::Status Synchronize();

  // Fails the group. Queued work ends promptly, on every rank.
  void Abort();

  // Why calls fail, or OK.
  absl::Status failure() const;

  std::vector<Traffic> traffic() const;

 private:
  CudaGroup(std::unique_ptr<ProcessGroup> host, std::unique_ptr<CudaEngine> engine);

  std::unique_ptr<ProcessGroup> host_;
  std::unique_ptr<CudaEngine> engine_;
  const ProcessStamp stamp_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_CUDA_GROUP_H_
