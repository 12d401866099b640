// Collectives and messages on GPU memory. Including this needs no CUDA toolkit.
//
//   auto group = shoal::CudaGroup::Create(*store, rank, size, gpu).value();
//   shoal::StreamGuard guard(shoal::Stream::FromCuda(gpu, stream));
//   shoal::Status status = group->Run(shoal::AllReduce({pointer, count}));

#ifndef SHOAL_CUDA_GROUP_H_
#define SHOAL_CUDA_GROUP_H_

#include <memory>
#include <span>
#include <vector>

#include "shoal/collective.h"
#include "shoal/process_group.h"
#include "shoal/status.h"
#include "shoal/store.h"
#include "shoal/stream.h"

namespace SHOAL_API_NAMESPACE {

// A buffer, and the rank that it goes to.
struct SendMessage {
  ConstBuffer buffer;
  int peer;
};

// A buffer, and the rank that fills it.
struct ReceiveMessage {
  Buffer buffer;
  int peer;
};

// One rank's membership of a group in which each rank has a GPU, or shares one. Thread-safe.
//
// Calls run in order, after the work that the caller's current stream has. Blocks from Allocate are
// recorded, and may be dropped at once. Failures are as for a ProcessGroup, but queued work meets
// them later: trust an output only after a Synchronize that succeeds.
class CudaGroup {
 public:
  static StatusOr<std::unique_ptr<CudaGroup>> Create(Store& store, int rank, int size, int gpu,
                                                     const GroupOptions& options = {});

  // Gives queued work two seconds, and aborts the rest.
  ~CudaGroup();

  // Queues a collective. Synchronizing with the event also reports the group's failure.
  StatusOr<Event> Start(const Collective& collective);

  // The same, and the current stream's later work waits for it.
  Status Run(const Collective& collective);

  // Queues messages that progress together. They match in order within a pair of ranks.
  StatusOr<Event> Exchange(std::span<const SendMessage> sends,
                           std::span<const ReceiveMessage> receives);

  // Waits for all queued work, and returns the group's failure.
  Status Synchronize();

  // Fails the group. Queued work ends promptly, on every rank.
  void Abort();

  // Why calls fail, or a success.
  Status failure() const;

  std::vector<Traffic> traffic() const;

 private:
  struct Impl;
  explicit CudaGroup(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace SHOAL_API_NAMESPACE

#endif  // SHOAL_CUDA_GROUP_H_
