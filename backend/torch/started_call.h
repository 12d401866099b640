#ifndef SHOAL_BACKEND_TORCH_STARTED_CALL_H_
#define SHOAL_BACKEND_TORCH_STARTED_CALL_H_

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/torch/operands.h"
#include "backend/work.h"

namespace shoal::torch_adapter {

struct HeldTensors {
  // With the storages and layouts that they had when the call was issued.
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> result;  // The caller's own outputs.
  std::optional<DenseTensor> message;
};

// A call on the host, with what it uses until it is done. Releasing a tensor can take the GIL, so
// this is released by a caller's thread or a callback thread, never by one that is moving data.
// Thread-safe.
class StartedCall {
 public:
  using Starter = absl::FunctionRef<Work(const HeldTensors&)>;

  static std::shared_ptr<StartedCall> Start(HeldTensors tensors, bool is_send, Starter start);

  // This process's calls that have been given `storage`, among them all that still use its memory.
  static std::vector<std::shared_ptr<StartedCall>> Using(const c10::Storage& storage);

  StartedCall(HeldTensors held, bool is_send, Starter start)
      : tensors(std::move(held)), is_send(is_send), work(start(tensors)) {}

  // Once the work is done: stores a message that was received into a copy. A second caller waits
  // for the first.
  void WriteBack();

  const HeldTensors tensors;
  const bool is_send;
  const Work work;

 private:
  std::mutex mutex_;
  bool written_ = false;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_STARTED_CALL_H_
