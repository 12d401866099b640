#ifndef SHOAL_BACKEND_TORCH_PYTHON_FUTURES_H_
#define SHOAL_BACKEND_TORCH_PYTHON_FUTURES_H_

#include <pybind11/pybind11.h>

namespace shoal::torch_adapter {

// Binds Shoal's Works, whose `get_future` gives a subclass of torch's future. Its callbacks run in
// the order in which they were attached, however soon each call ends, and its `wait` sees Ctrl-C.
void BindWorksAndFutures(pybind11::module_& module);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_PYTHON_FUTURES_H_
