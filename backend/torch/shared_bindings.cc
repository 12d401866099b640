// All state in this file is guarded by the GIL, and never destroyed.

#include "backend/torch/shared_bindings.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/stl.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "allocator/allocator.h"
#include "backend/torch/cuda_streams.h"
#include "backend/torch/errors.h"
#include "backend/torch/shared_tensor.h"
#include "backend/torch/started_call.h"
#include "base/status.h"
#include "base/wire.h"
#include "cuda/gpu.h"
#include "ipc/endpoint.h"
#include "stream/stream.h"

namespace shoal::torch_adapter {
namespace {

namespace py = pybind11;

// Only a sender that is stopped takes more than a moment to hand over a segment.
constexpr Duration kImportTimeout = std::chrono::minutes(5);

// Unlike ThrowIfError: a damaged ticket is not the caller's ValueError, and timeouts have a type.
void Check(const absl::Status& status) {
  if (status.ok()) return;
  RethrowInterrupt();
  PyErr_SetString(absl::IsDeadlineExceeded(status) ? PyExc_TimeoutError : PyExc_RuntimeError,
                  std::string(status.message()).c_str());
  throw py::error_already_set();
}

// Not a scope guard: while Python exits, a daemon thread that asks for the GIL is unwound, which
// in a destructor would abort the process. `wait` must not throw.
template <typename Wait>
auto WithoutGil(Wait wait) {
  PyThreadState* const state = PyEval_SaveThread();
  auto result = wait();
  PyEval_RestoreThread(state);
  return result;
}

Deadline AfterSeconds(std::optional<double> seconds) {
  if (!seconds.has_value()) return Deadline::Never();
  return Deadline::After(absl::ToChronoNanoseconds(absl::Seconds(std::max(0.0, *seconds))));
}

// Keeps torch from moving memory that a peer or a stream uses. A program that has no such memory
// never comes here. Any thread may call it: DDP allocates its buckets without the GIL.
void InstallTorchHooks() {
  static constinit std::atomic<bool> installed = false;
  if (installed.load() || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  py::module_::import("shoal._pickling").attr("install")();
  installed.store(true);
}

// Copies that are queued. Each holds those of its storages that the allocator can't look after.
class QueuedCopies {
 public:
  static QueuedCopies& Get() {
    static auto* const copies = new QueuedCopies;
    return *copies;
  }

  void Enqueue(const at::Tensor& destination, const at::Tensor& source) {
    InstallTorchHooks();
    const Stream stream = CurrentStream();
    Check(stream.Enqueue(CopyTask(destination, source)));
    Copy copy = {stream.Record()};
    for (const c10::Storage& storage : {destination.storage(), source.storage()}) {
      if (IsShared(storage)) {
        RecordStream(storage.data(), stream);
      } else {
        copy.storages.push_back(storage);
      }
    }
    Queue& queue = queues_[stream.id()];
    queue.stream = stream;
    queue.copies.push_back(std::move(copy));
    ReleaseFinished();
  }

  void ReleaseFinished() {
    // Dropped last, since releasing a storage can run Python code that comes back here.
    std::vector<Copy> finished;
    for (auto& [id, queue] : queues_) {
      for (; !queue.copies.empty() && queue.copies.front().done.Query(); queue.copies.pop_front()) {
        finished.push_back(std::move(queue.copies.front()));
      }
    }
    std::erase_if(queues_, [](const auto& item) { return item.second.copies.empty(); });
  }

  // Waits for the copies that use a private `storage`, or for all if it is null.
  void Finish(const c10::Storage& storage) {
    std::vector<Event> events;
    for (const auto& [id, queue] : queues_) {
      for (const Copy& copy : queue.copies) {
        const auto same = [&](const c10::Storage& held) { return held.is_alias_of(storage); };
        if (!storage || std::ranges::any_of(copy.storages, same)) events.push_back(copy.done);
      }
    }
    for (const Event& event : events) {
      const absl::Status status = WithoutGil([&] { return event.Synchronize(Deadline::Never()); });
      if (absl::IsCancelled(status)) Check(status);
    }
    ReleaseFinished();
  }

 private:
  struct Copy {
    Event done;
    std::vector<c10::Storage> storages;
  };
  struct Queue {
    Stream stream;  // Keeps its id from being reused.
    std::deque<Copy> copies;
  };

  std::map<const void*, Queue> queues_;
};

// Waits for the calls that use a private `storage`, but not for sends, as their receiver may first
// want the tensor that is being shared. Says whether a send is still reading it.
bool FinishCallsOn(const c10::Storage& storage) {
  bool being_sent = false;
  for (const std::shared_ptr<StartedCall>& call : StartedCall::Using(storage)) {
    if (call->is_send) {
      being_sent |= !call->work.done();
      continue;
    }
    const absl::Status status = WithoutGil([&] { return call->work.Wait(); });
    if (!status.ok()) RethrowInterrupt();
    // The call's own error is for whoever waits for it.
    if (!call->work.done()) Check(status);
    call->WriteBack();
  }
  return being_sent;
}

void Share(const c10::Storage& storage, bool pinned) {
  InstallTorchHooks();
  if (IsShared(storage)) return;
  QueuedCopies::Get().Finish(storage);
  const bool being_sent = FinishCallsOn(storage);
  // Another thread may have shared it meanwhile.
  if (!IsShared(storage)) MoveToShared(storage, pinned, /*still_read=*/being_sent);
}

// The storages that were sent or received, so that views which shared one still do on arrival.
class KnownStorages {
 public:
  static KnownStorages& Get() {
    static auto* const known = new KnownStorages;
    return *known;
  }

  // Null unless there is one over exactly this range.
  c10::Storage Find(const void* data, size_t bytes) const {
    const auto entry = storages_.find(data);
    if (entry == storages_.end()) return {};
    c10::Storage storage(entry->second.lock());
    return storage && storage.data() == data && storage.nbytes() == bytes ? storage
                                                                          : c10::Storage();
  }

  void Add(const c10::Storage& storage) {
    if (storages_.size() >= prune_at_) {
      std::erase_if(storages_, [](const auto& item) { return item.second.expired(); });
      prune_at_ = 2 * storages_.size() + 64;
    }
    storages_.insert_or_assign(storage.data(), storage.getWeakStorageImpl());
  }

 private:
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  size_t prune_at_ = 0;
};

// A ticket, the storage's offset and size in its block, and the UUID of its GPU if it is on one.
// An empty storage needs no ticket.
using SentStorage = std::tuple<py::bytes, size_t, size_t, py::bytes>;

std::string NameOfGpu(c10::Device device) {
  if (!device.is_cuda()) return "";
  const absl::StatusOr<const cuda::Gpu*> gpu = cuda::Gpu::Get(device.index());
  Check(gpu.status());
  return Encode((*gpu)->uuid());
}

// Processes may number their GPUs differently.
c10::Device DeviceNamed(const std::string& name) {
  if (name.empty()) return c10::kCPU;
  cuda::Uuid uuid = {};
  TORCH_CHECK(Decode(name, uuid), "a shared tensor names no GPU: the message is damaged");
  py::module_::import("torch.cuda").attr("init")();
  const absl::StatusOr<const cuda::Gpu*> gpu = cuda::Gpu::Find(uuid);
  Check(Annotate("receiving shared memory", gpu.status()));
  return DeviceOf((*gpu)->index());
}

at::Tensor EmptyOn(c10::Device device, c10::IntArrayRef sizes, c10::ScalarType dtype, bool pinned) {
  using enum Memory::Kind;
  const c10::DeviceGuard guard(device);
  return EmptyShared(sizes, dtype, device.is_cuda() ? kGpu : pinned ? kPinned : kHost);
}

SentStorage SendStorage(const c10::Storage& storage) {
  TORCH_CHECK(IsShared(storage), "this storage is not in Shoal's memory");
  const std::string gpu = NameOfGpu(storage.device());
  if (storage.nbytes() == 0) return {"", 0, 0, gpu};
  const FollowTorchStream guard(storage.device());
  const auto* data = static_cast<const std::byte*>(storage.data());
  const absl::StatusOr<std::string> ticket = Export(data);
  Check(ticket.status());
  storage.unsafeGetStorageImpl()->set_resizable(false);
  KnownStorages::Get().Add(storage);
  return {*ticket, data - FindBlock(data)->data, storage.nbytes(), gpu};
}

// With `may_be_used`, a ticket that has been used already gives a null storage, and no error.
c10::Storage ReceiveStorage(const SentStorage& sent, bool may_be_used = false) {
  InstallTorchHooks();
  const std::string ticket = std::get<0>(sent);
  const size_t offset = std::get<1>(sent);
  const size_t bytes = std::get<2>(sent);
  const c10::Device device = DeviceNamed(std::get<3>(sent));
  if (ticket.empty() && bytes == 0) return EmptyOn(device, {0}, c10::kByte, false).storage();
  const FollowTorchStream guard(device);
  absl::StatusOr<BlockRef> block =
      WithoutGil([&] { return Import(ticket, Deadline::After(kImportTimeout)); });
  if (may_be_used && absl::IsFailedPrecondition(block.status())) return {};
  Check(block.status());
  c10::Storage storage = StorageOver(*std::move(block), offset, bytes);
  if (c10::Storage known = KnownStorages::Get().Find(storage.data(), bytes)) return known;
  KnownStorages::Get().Add(storage);
  return storage;
}

// Whether a storage, a dtype, a geometry and ReceiveTensor's flags say all there is to say.
bool IsPlain(const at::Tensor& tensor) {
  return (tensor.is_cpu() || tensor.is_cuda()) && tensor.layout() == c10::kStrided &&
         tensor.has_storage() && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

bool IsSharedTensor(const at::Tensor& tensor) {
  return tensor.has_storage() && IsShared(tensor.storage());
}

// ReceiveTensor's arguments, or None for a tensor that is not plain, shared and a leaf.
py::object SendTensor(const at::Tensor& tensor) {
  if (!IsPlain(tensor) || !IsShared(tensor.storage()) || !tensor.is_leaf()) return py::none();
  return py::make_tuple(SendStorage(tensor.storage()), static_cast<int>(tensor.scalar_type()),
                        tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset(),
                        tensor.is_conj(), tensor.is_neg(), tensor.requires_grad());
}

at::Tensor ReceiveTensor(const SentStorage& sent, int dtype_code, const std::vector<int64_t>& sizes,
                         const std::vector<int64_t>& strides, int64_t offset, bool conjugated,
                         bool negated, bool requires_grad) {
  c10::Storage storage = ReceiveStorage(sent);
  const auto dtype = static_cast<c10::ScalarType>(dtype_code);
  const auto natural = [](int64_t number) { return number >= 0; };
  TORCH_CHECK(dtype_code >= 0 && dtype_code < static_cast<int>(c10::ScalarType::Undefined) &&
                  sizes.size() == strides.size() && std::ranges::all_of(sizes, natural) &&
                  std::ranges::all_of(strides, natural) && natural(offset) &&
                  at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype),
                                                   offset) <= storage.nbytes(),
              "a shared tensor does not fit in its storage: the message is damaged");
  const auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  if (conjugated) tensor._set_conj(true);
  if (negated) tensor._set_neg(true);
  if (requires_grad) tensor.requires_grad_();
  return tensor;
}

const c10::Storage& Unpack(py::handle storage) {
  if (!THPStorage_Check(storage.ptr())) throw py::type_error("expected a torch.UntypedStorage");
  return THPStorage_Unpack(storage.ptr());
}

std::map<std::string, uint64_t> StatsByName() {
  const AllocatorStats stats = WithoutGil(GetAllocatorStats);
  return {{"allocated_bytes", stats.allocated_bytes},
          {"peak_allocated_bytes", stats.peak_allocated_bytes},
          {"lent_bytes", stats.lent_bytes},
          {"cached_bytes", stats.cached_bytes},
          {"imported_bytes", stats.imported_bytes},
          {"segments", stats.segments},
          {"imported_segments", stats.imported_segments},
          {"allocations", stats.allocations},
          {"cache_hits", stats.cache_hits},
          {"exports", stats.exports},
          {"imports", stats.imports}};
}

void BindMemory(py::module_& module) {
  module.def("empty_shared",
             [](const std::vector<int64_t>& sizes, c10::ScalarType dtype, c10::Device device,
                bool pinned) { return EmptyOn(device, sizes, dtype, pinned); });
  module.def("is_plain", &IsPlain);
  module.def("is_shared", &IsSharedTensor);
  module.def("is_shared_storage", [](py::handle storage) { return IsShared(Unpack(storage)); });
  module.def("share_storage",
             [](py::handle storage, bool pinned) { Share(Unpack(storage), pinned); });
  module.def("send_storage", [](py::handle storage) { return SendStorage(Unpack(storage)); });
  module.def("receive_storage", [](const SentStorage& sent) {
    return py::reinterpret_steal<py::object>(THPStorage_Wrap(ReceiveStorage(sent)));
  });
  module.def("receive_storage_unless_used", [](const SentStorage& sent) -> py::object {
    c10::Storage storage = ReceiveStorage(sent, /*may_be_used=*/true);
    if (!storage) return py::none();
    return py::reinterpret_steal<py::object>(THPStorage_Wrap(std::move(storage)));
  });
  module.def("send_tensor", &SendTensor);
  module.def("receive_tensor", &ReceiveTensor);
  module.def("awaits_receiver", [](const std::string& ticket) { return AwaitsImport(ticket); });
  module.def("empty_cache", [] {
    QueuedCopies::Get().ReleaseFinished();
    WithoutGil([] {
      EmptyCache();
      return true;
    });
  });
  module.def("allocator_stats", &StatsByName);

  module.def("own_address", [] {
    const absl::StatusOr<ipc::Address> address = ipc::OwnAddress();
    Check(address.status());
    return py::bytes(Encode(*address));
  });
  module.def("can_reach", [](const std::string& encoded) {
    ipc::Address address;
    TORCH_CHECK(Decode(encoded, address), "a peer's address is damaged");
    const absl::Status status = ipc::Probe(address);
    if (!absl::IsNotFound(status) && !absl::IsPermissionDenied(status)) Check(status);
    return status.ok();
  });
}

void BindStreams(py::module_& module) {
  py::class_<Event>(module, "Event", py::module_local())
      .def(py::init<>())
      .def("query", &Event::Query)
      .def("synchronize", [](const Event& event, std::optional<double> seconds) {
        Check(WithoutGil([&] { return event.Synchronize(AfterSeconds(seconds)); }));
        QueuedCopies::Get().ReleaseFinished();
      });
  py::class_<Stream>(module, "Stream", py::module_local())
      .def_static("host", &Stream::Host)
      .def_static("of_torch", &FromTorch)
      .def_static("cuda_default", [](int gpu) { return Stream::FromCuda(gpu, nullptr); })
      .def_property_readonly(
          "id", [](const Stream& stream) { return reinterpret_cast<uintptr_t>(stream.id()); })
      .def("record", &Stream::Record)
      .def("wait", [](const Stream& stream, const Event& event) {
        Check(WithoutGil([&] { return stream.Wait(event, Deadline::Never()); }));
      });
  module.def("current_stream", [] { return CurrentStream(); });
  module.def("exchange_current_stream", &ExchangeCurrentStream);
  module.def("current_torch_stream", [](c10::Device device) {
    return TorchCuda().getStream(device.has_index() ? device : TorchCuda().getDevice());
  });
  module.def("exchange_torch_stream",
             [](const c10::Stream& stream) { return TorchCuda().exchangeStream(stream); });
  module.def("record_stream", [](const at::Tensor& tensor, const Stream& stream) {
    if (IsSharedTensor(tensor)) RecordStream(tensor.storage().data(), stream);
  });
  module.def("enqueue_copy", [](const at::Tensor& destination, const at::Tensor& source) {
    QueuedCopies::Get().Enqueue(destination, source);
  });
  module.def("finish_copies", [] { QueuedCopies::Get().Finish({}); });
  module.def("finish_copies_of",
             [](py::handle storage) { QueuedCopies::Get().Finish(Unpack(storage)); });
}

}  // namespace

void BindSharedTensors(py::module_& module) {
  SetBeforeSharing(InstallTorchHooks);
  BindMemory(module);
  BindStreams(module);
}

}  // namespace shoal::torch_adapter
