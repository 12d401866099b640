#ifndef SHOAL_BACKEND_TORCH_PYTHON_NCCL_H_
#define SHOAL_BACKEND_TORCH_PYTHON_NCCL_H_

#include <memory>

#include "backend/torch/torch_nccl.h"

namespace shoal::torch_adapter {

// The one that python/shoal/_nccl.py implements. `options` are NCCL's or null, and nobody else
// changes them.
std::shared_ptr<TorchNccl> PythonNccl(OptionsPtr options);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_PYTHON_NCCL_H_
