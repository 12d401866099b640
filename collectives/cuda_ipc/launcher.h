#ifndef SHOAL_COLLECTIVES_CUDA_IPC_LAUNCHER_H_
#define SHOAL_COLLECTIVES_CUDA_IPC_LAUNCHER_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "allocator/block.h"
#include "allocator/segment.h"
#include "collectives/call.h"
#include "collectives/cuda_ipc/layout.h"
#include "cuda/gpu.h"
#include "rendezvous/rendezvous.h"
#include "stream/stream.h"

namespace shoal::cuda_ipc {

// Whether the kernel can make such a call, where each rank puts in `bytes`.
bool Suits(Operation operation, DType dtype, ReduceOp op, size_t bytes);

// One rank's side of the kernel: its memory, and its peers'. All launches go on one stream. Launch
// is for one thread at a time, and the rest is thread-safe.
class Launcher {
 public:
  // Takes two rounds of `rendezvous`, and fails only if that does. The result is null if any rank
  // can't take part, and `refusal` then says why.
  static absl::StatusOr<std::unique_ptr<Launcher>> Create(Rendezvous& rendezvous,
                                                          const Stream& stream,
                                                          std::string& refusal);

  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  // Its kernels must have ended.
  ~Launcher();

  // Queues a call that Suits, on which all ranks have agreed.
  absl::Status Launch(const Call& call);

  // Names the ranks that a kernel has given up on, if any. Later kernels then give up at once.
  absl::Status failure() const;

  // Makes the kernels that are waiting give up.
  void Abort();

 private:
  Launcher(const Rendezvous& rendezvous, Stream stream);

  absl::StatusOr<std::string> Prepare();
  absl::Status Attach(const std::vector<std::string>& offers, Deadline deadline);
  Report& report() const { return *reinterpret_cast<Report*>(report_->data); }

  const RankNames names_;
  const Stream stream_;
  const cuda::Gpu* gpu_ = nullptr;
  CUmod_st* module_ = nullptr;
  CUfunc_st* function_ = nullptr;
  BlockRef report_;
  std::vector<std::shared_ptr<allocator::Segment>> segments_;
  Arguments next_ = {};
};

}  // namespace shoal::cuda_ipc

#endif  // SHOAL_COLLECTIVES_CUDA_IPC_LAUNCHER_H_
