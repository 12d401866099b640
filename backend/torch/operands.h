// Tensors as buffers.

#ifndef SHOAL_BACKEND_TORCH_OPERANDS_H_
#define SHOAL_BACKEND_TORCH_OPERANDS_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "backend/process_group.h"

namespace shoal::torch_adapter {

enum class Access : uint8_t { kRead, kWrite, kReadWrite };

// kBytes for a type that Shoal can only move.
DType DTypeOf(at::ScalarType type);

// Tensors with the storages and layouts that these have now, whatever is assigned to their `data`
// later. One that is not dense is returned as it is.
std::vector<at::Tensor> Snapshot(at::TensorList tensors);

// Whether a call would work on a copy of the tensor.
bool NeedsCopy(const at::Tensor& tensor);

// A tensor's values in row-major order: its own memory if they lie so, and otherwise a copy. Holds
// no reference to the tensor, whose release may need the GIL, so the caller keeps that alive.
// Copies of CUDA tensors are made on the current stream.
class DenseTensor {
 public:
  // InvalidArgument for a tensor that can't be used so. Without `fill`, a copy gets no values.
  static absl::StatusOr<DenseTensor> Of(const at::Tensor& tensor, Access access, c10::Device device,
                                        bool fill = true);

  const Buffer& buffer() const { return buffer_; }
  bool is_copy() const { return copy_.defined() || store_back_ != nullptr; }

  // For a CUDA tensor: makes `host` the buffer. WriteBack then begins with `store_back`, and is
  // complete on return.
  void Stage(const Buffer& host, std::function<void()> store_back) {
    buffer_ = host;
    store_back_ = std::move(store_back);
  }

  // Whether WriteBack writes to Shoal's shared memory, which a peer may have passed too.
  bool writes_back_to_shared_memory() const;

  // Stores a copy that was made for writing into the tensor.
  void WriteBack() const;

 private:
  Buffer buffer_;
  at::Tensor copy_;
  at::Tensor destination_;
  std::function<void()> store_back_;
};

// Makes the collectives of one batch from tensors. It works when the batch has its turn, so that a
// copy sees the results of earlier calls. A tensor that can't be used becomes the next call's
// refusal, which its peers are told of.
class Operands {
 public:
  Operands(ProcessGroup::Runner runner, int rank, int size, std::optional<Duration> timeout,
           c10::Device device)
      : runner_(runner), rank_(rank), size_(size), timeout_(timeout), device_(device) {}

  int rank() const { return rank_; }
  int size() const { return size_; }

  // For a batch on a GPU that passes only copies on the CPU.
  void MoveToCpu() { device_ = c10::kCPU; }

  // These stay valid until Run returns.
  Buffer Use(const at::Tensor& tensor, Access access);
  Buffer UseOne(at::TensorList tensors, Access access);
  Parts UseEach(at::TensorList tensors, Access access);
  Parts UseRows(const at::Tensor& tensor, at::IntArrayRef rows, Access access);  // Even if empty.
  Parts Keep(std::vector<Buffer> list) { return lists_.emplace_back(std::move(list)); }

  void Refuse(const std::string& reason);

  // Adds to what all ranks must agree on in the calls that follow.
  void Require(int64_t value);

  absl::Status Run(Collective collective);

  // Calls `calls`, in which Run only checks its arguments. A refusal becomes the next call's.
  void Rehearse(absl::FunctionRef<void()> calls);
  bool rehearsing() const { return rehearsing_; }
  const absl::Status& refusal() const { return refusal_; }

 private:
  absl::Status RunWithCopies(Collective& collective);

  ProcessGroup::Runner runner_;
  int rank_;
  int size_;
  std::optional<Duration> timeout_;
  c10::Device device_;
  uint64_t context_ = 0;
  bool rehearsing_ = false;
  absl::Status refusal_;
  std::vector<DenseTensor> copies_;
  std::list<std::vector<Buffer>> lists_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_OPERANDS_H_
