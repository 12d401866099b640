#include "backend/torch/python_nccl.h"

#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <utility>

namespace shoal::torch_adapter {
namespace {

template <typename Result, typename... Arguments>
Result CallPython(const char* function, const Arguments&... arguments) {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::object result =
      pybind11::module_::import("shoal._nccl").attr(function)(arguments...);
  if constexpr (requires { typename Result::element_type; }) {
    return Result::unsafe_reclaim_from_nonowning(result.cast<typename Result::element_type*>());
  } else {
    return result.cast<Result>();
  }
}

class NcclFromPython final : public TorchNccl {
 public:
  explicit NcclFromPython(OptionsPtr options) : options_(std::move(options)) {}

  BackendPtr Make(const Request& request) const override {
    BackendPtr nccl = CallPython<BackendPtr>(
        "create", request.store, request.rank, request.size, request.timeout, request.global_ranks,
        request.name, request.description, request.bound_to, request.split_from, options_);
    nccl->setGroupUid(request.name);
    nccl->setGroupDesc(request.description);
    return nccl;
  }

  bool ConnectsWhenMade() const override { return CallPython<bool>("connects_when_made"); }

  OptionsPtr CopyOptions() const override {
    return CallPython<OptionsPtr>("copy_options", options_);
  }

  std::shared_ptr<TorchNccl> With(const OptionsPtr& options) const override {
    const bool for_nccl = options && CallPython<bool>("is_options", options);
    return PythonNccl(for_nccl ? CallPython<OptionsPtr>("copy_options", options) : options_);
  }

  bool CudaInUse() const override { return CallPython<bool>("cuda_in_use"); }

  std::optional<c10::Device> CurrentGpu() const override {
    return CallPython<std::optional<c10::Device>>("current_gpu");
  }

  std::optional<c10::Device> UsualGpu() const override {
    return CallPython<std::optional<c10::Device>>("usual_gpu");
  }

 private:
  const OptionsPtr options_;
};

}  // namespace

std::shared_ptr<TorchNccl> PythonNccl(OptionsPtr options) {
  return std::make_shared<NcclFromPython>(std::move(options));
}

}  // namespace shoal::torch_adapter
