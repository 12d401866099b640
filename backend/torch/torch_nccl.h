#ifndef SHOAL_BACKEND_TORCH_TORCH_NCCL_H_
#define SHOAL_BACKEND_TORCH_TORCH_NCCL_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace shoal::torch_adapter {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using OptionsPtr = c10::intrusive_ptr<c10d::Backend::Options>;

// Where torch's own NCCL backends come from, with a program's options for them. Their header needs
// CUDA's, so Python makes them, and every method may take the GIL. Asking never starts CUDA.
class TorchNccl {
 public:
  struct Request {
    c10::intrusive_ptr<c10d::Store> store;
    int rank;
    int size;
    std::chrono::milliseconds timeout;
    std::vector<uint64_t> global_ranks;  // Empty for the default group.
    std::string name;
    std::string description;
    std::optional<c10::Device> bound_to;
    BackendPtr split_from;
  };

  virtual ~TorchNccl() = default;

  // The backend that "nccl" would be.
  virtual BackendPtr Make(const Request& request) const = 0;

  // Whether making one connects all of its ranks, and so needs `bound_to`. It does from torch 2.15.
  // Before that, a backend connects what each call is the first to need.
  virtual bool ConnectsWhenMade() const = 0;

  // A new copy of the options, or of the default ones.
  virtual OptionsPtr CopyOptions() const = 0;

  // For a group that is derived from this one. Unless `options` are NCCL's, it keeps these.
  virtual std::shared_ptr<TorchNccl> With(const OptionsPtr& options) const = 0;

  // Whether this process has begun to use CUDA.
  virtual bool CudaInUse() const = 0;

  // This thread's current GPU, if the process has used it.
  virtual std::optional<c10::Device> CurrentGpu() const = 0;

  // The same, if it is also the one that "nccl" would guess for this rank of the job.
  virtual std::optional<c10::Device> UsualGpu() const = 0;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_TORCH_NCCL_H_
