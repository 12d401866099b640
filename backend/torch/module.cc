#include <pybind11/pybind11.h>
#include <torch/version.h>

PYBIND11_MODULE(_C, module) { module.attr("built_for_torch") = TORCH_VERSION; }
