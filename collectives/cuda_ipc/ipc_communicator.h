#ifndef SHOAL_COLLECTIVES_CUDA_IPC_IPC_COMMUNICATOR_H_
#define SHOAL_COLLECTIVES_CUDA_IPC_IPC_COMMUNICATOR_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "allocator/block.h"
#include "allocator/segment.h"
#include "collectives/call.h"
#include "collectives/communicator.h"
#include "collectives/cuda_ipc/layout.h"
#include "collectives/device_communicator.h"
#include "collectives/group/group_context.h"
#include "cuda/gpu.h"
#include "stream/stream.h"

namespace shoal::cuda_ipc {

// Whether the kernel can make such a call, where each rank puts in `bytes`.
bool Suits(Operation operation, DType dtype, ReduceOp op, size_t bytes);

// One rank's side of the kernel: its memory, and its peers'. It takes the calls that Suit.
class IpcCommunicator final : public DeviceCommunicator {
 public:
  // Loads the kernel and allocates its memory. That needs no peer, but CUDA may wait for all of the
  // GPU's work first, so make this before queuing any that waits for a peer. `group` must outlive
  // it.
  IpcCommunicator(const GroupContext& group, Stream stream);
  IpcCommunicator(const IpcCommunicator&) = delete;
  IpcCommunicator& operator=(const IpcCommunicator&) = delete;

  // Its kernels must have ended.
  ~IpcCommunicator() override;

  // Opens the peers' memory and checks the kernel. All ranks must call it, and get the same result:
  // why the kernel can't be used, or an empty text if it can.
  absl::StatusOr<std::string> Connect(Communicator& host);

  absl::Status Queue(const AgreedCall& agreed, Communicator& /*host*/) override {
    return Launch(agreed.call);
  }

  // Names the ranks that a kernel has given up on, if any. Later kernels then give up at once.
  absl::Status failure() override;

  // Makes the kernels that are waiting give up.
  void Abort() override;

 private:
  absl::StatusOr<std::string> Prepare();
  absl::Status Attach(const std::vector<std::string>& offers);
  absl::Status Launch(const Call& call);
  Report& report() const { return *reinterpret_cast<Report*>(report_->data); }

  const GroupContext& group_;
  const Stream stream_;
  const cuda::Gpu* gpu_ = nullptr;
  CUmod_st* module_ = nullptr;
  CUfunc_st* function_ = nullptr;
  BlockRef report_;
  std::vector<std::shared_ptr<allocator::Segment>> segments_;
  Arguments next_ = {};
  absl::StatusOr<std::string> offer_;  // How peers can open this rank's memory.
};

}  // namespace shoal::cuda_ipc

#endif  // SHOAL_COLLECTIVES_CUDA_IPC_IPC_COMMUNICATOR_H_
