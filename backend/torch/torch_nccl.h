#ifndef SHOAL_BACKEND_TORCH_TORCH_NCCL_H_
#define SHOAL_BACKEND_TORCH_TORCH_NCCL_H_

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace shoal::torch_adapter {

// Where torch's own NCCL backend comes from. Its header needs CUDA's, so Python makes it, and both
// methods take the GIL.
class TorchNccl {
 public:
  virtual ~TorchNccl() = default;

  // A backend with the ranks, name and timeout of `like`.
  virtual c10::intrusive_ptr<c10d::Backend> Make(const c10::intrusive_ptr<c10d::Store>& store,
                                                 c10d::Backend& like) const = 0;

  // Whether this process has begun to use CUDA. Asking does not begin it.
  virtual bool CudaInUse() const = 0;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_TORCH_NCCL_H_
