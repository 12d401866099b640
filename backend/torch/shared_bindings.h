#ifndef SHOAL_BACKEND_TORCH_SHARED_BINDINGS_H_
#define SHOAL_BACKEND_TORCH_SHARED_BINDINGS_H_

#include <pybind11/pybind11.h>

namespace shoal::torch_adapter {

// Adds the private functions that Python's shared tensors and streams stand on.
void BindSharedTensors(pybind11::module_& module);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_SHARED_BINDINGS_H_
