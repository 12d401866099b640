// `shoal._C`, which is private. python/shoal/_C.pyi describes it.

#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <filesystem>
#include <tuple>

#include "backend/torch/errors.h"
#include "backend/torch/exit.h"
#include "backend/torch/flight_log.h"
#include "backend/torch/lazy_views.h"
#include "backend/torch/python_futures.h"
#include "backend/torch/python_nccl.h"
#include "backend/torch/shared_bindings.h"
#include "backend/torch/stores.h"
#include "backend/torch/torch_backend.h"
#include "base/version.h"

namespace shoal::torch_adapter {
namespace {

namespace py = pybind11;
using ReleasesGil = py::call_guard<py::gil_scoped_release>;

void BindFileStore(py::module_& module) {
  py::class_<TorchFileStore, c10d::Store, c10::intrusive_ptr<TorchFileStore>>(module, "FileStore",
                                                                              R"(
A ``torch.distributed.Store`` in one file, which its last user removes.

``world_size`` is the number of processes that will open it: the file stays until
that many have. A file that a killed job left behind is safe to use.
)")
      .def(py::init([](const std::filesystem::path& path, int world_size) {
             const py::gil_scoped_release unlocked;
             return TorchFileStore::Open(path, world_size);
           }),
           py::arg("path"), py::arg("world_size") = -1)
      .def_property_readonly(
          "path",
          [](const TorchFileStore& store) {
            return py::module_::import("os").attr("fsdecode")(py::bytes(store.path()));
          })
      .attr("__module__") = "shoal";
}

c10::intrusive_ptr<TorchBackend> CreateBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size,
                                               std::chrono::milliseconds timeout,
                                               const std::vector<uint64_t>& global_ranks,
                                               bool has_nccl, c10d::Backend::Options* nccl_options,
                                               bool reconfigurable) {
  PassLazyViewsThrough();
  auto options = c10::make_intrusive<TorchBackend::OwnOptions>("shoal", timeout);
  options->global_ranks_in_group = global_ranks;
  std::shared_ptr<TorchNccl> nccl;
  if (has_nccl) {
    nccl = PythonNccl(OptionsPtr::unsafe_reclaim_from_nonowning(nccl_options));
  }
  return TorchBackend::Create({store, rank, size, std::move(options), std::move(nccl),
                               /*as_gloo=*/false, /*one_machine_only=*/false, reconfigurable});
}

c10::intrusive_ptr<TorchBackend> StandInForGloo(const c10::intrusive_ptr<c10d::Store>& store,
                                                int rank, int size, c10d::Backend::Options* options,
                                                bool one_machine_only, bool reconfigurable) {
  PassLazyViewsThrough();
  return TorchBackend::Create(
      {store, rank, size, OptionsPtr::unsafe_reclaim_from_nonowning(options),
       /*nccl=*/nullptr, /*as_gloo=*/true, one_machine_only, reconfigurable});
}

// What `isinstance` takes a backend for. Before 2.14, torch sets the timeouts of Gloo and NCCL
// alone, and frameworks look for NCCL's class before they use its methods.
py::object ApparentClassOf(const TorchBackend& backend) {
  const py::module_ dist = py::module_::import("torch.distributed");
  if (const BackendPtr nccl = backend.nccl()) return py::type::of(py::cast(nccl));
  py::object own = py::type::of<TorchBackend>();
  if (!backend.as_gloo() && py::hasattr(dist, "set_timeout")) return own;
  return py::getattr(dist, "ProcessGroupGloo", own);
}

// The methods that only NCCL's class has, such as `register_mem_pool`.
py::object AttributeOfNccl(TorchBackend& backend, const std::string& name) {
  BackendPtr nccl = backend.nccl();
  if (!nccl && name == "register_mem_pool") {
    const py::gil_scoped_release unlocked;
    nccl = backend.NcclOnDemand();
  }
  if (!nccl) throw py::attribute_error("'shoal._C.Backend' object has no attribute '" + name + "'");
  py::object attribute = py::cast(nccl).attr(name.c_str());
  // Before 2.15 these two are not virtual.
  if (name != "_start_time_estimate" && name != "_end_time_estimate") return attribute;
  return py::cpp_function([&backend, attribute, starts = name == "_start_time_estimate"] {
    backend.SetEstimating(starts);
    return attribute();
  });
}

void BindBackend(py::module_& module) {
  using Options = TorchBackend::OwnOptions;
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options")
      .def("__deepcopy__", [](const Options& options, const py::dict& /*memo*/) {
        return c10::make_intrusive<Options>(options);
      });
  py::class_<TorchBackend, c10d::Backend, c10::intrusive_ptr<TorchBackend>>(module, "Backend")
      .def_static("create", &CreateBackend, py::arg("store"), py::arg("rank"), py::arg("size"),
                  py::arg("timeout"), py::arg("global_ranks"), py::arg("has_nccl"),
                  py::arg("nccl_options"), py::arg("reconfigurable") = false, ReleasesGil())
      .def_static("stand_in_for_gloo", &StandInForGloo, ReleasesGil())
      .def_property_readonly("options",
                             [](TorchBackend& backend) {
                               const BackendPtr nccl = backend.nccl();
                               return nccl ? py::object(py::cast(nccl).attr("options"))
                                           : py::cast(backend.getBackendOptions());
                             })
      .def_property_readonly("connected_nccl", &TorchBackend::ConnectedNccl)
      .def("serve_cuda", &TorchBackend::ServeCuda, ReleasesGil())
      .def("set_split_source",
           [](TorchBackend& backend, c10d::Backend* parent) {
             backend.SetSplitSource(BackendPtr::unsafe_reclaim_from_nonowning(parent));
           })
      .def("__getattr__", &AttributeOfNccl)
      .def_property_readonly("stands_in_for_gloo", &TorchBackend::as_gloo)
      .def_property_readonly("reconfigurable", &TorchBackend::reconfigurable)
      .def_property_readonly("store", &TorchBackend::store)
      .def("share_failure", &TorchBackend::ShareFailure, ReleasesGil())
      .def("fail_pending_work", &TorchBackend::FailPendingWork, ReleasesGil())
      .def("_set_default_timeout", &TorchBackend::setTimeout, py::arg("timeout"), ReleasesGil())
      .def("set_description", &TorchBackend::SetDescription, ReleasesGil())
      .def("get_error", &TorchBackend::getError, ReleasesGil())
      // Torch calls this on the ranks that a new group leaves out. They have nothing to do:
      // _compatibility.py gives it the NCCL backend instead, if that is connected.
      .def("perform_nocolor_split", [](const TorchBackend&, c10::Device) {})
      .def("waited_for", &TorchBackend::WaitedFor, ReleasesGil())
      .def("traffic", [](const TorchBackend& backend) {
        std::vector<std::tuple<std::string, std::string, uint64_t, uint64_t>> rows;
        for (const Traffic& row : backend.traffic()) {
          rows.emplace_back(NameOf(row.operation), NameOf(row.route), row.calls, row.bytes);
        }
        return rows;
      });
  // Assigning this attribute would change the class of the class.
  auto* type = reinterpret_cast<PyTypeObject*>(py::type::of<TorchBackend>().ptr());
  py::handle(type->tp_dict)["__class__"] =
      py::module_::import("builtins").attr("property")(py::cpp_function(ApparentClassOf));
  PyType_Modified(type);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::module_::import("torch.distributed");  // Binds the base classes.
  module.attr("version") = kVersion;
  BindGroupError(module.ptr());
  InstallInterruptCheck();
  InstallExitHooks();
  module.def("finish_at_exit", &FinishAtExit, ReleasesGil());
  module.def("flight_log", &FlightLog::Read);
  BindFileStore(module);
  BindWorksAndFutures(module);
  BindBackend(module);
  BindSharedTensors(module);
}

}  // namespace shoal::torch_adapter
