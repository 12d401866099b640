#include "backend/torch/torch_network.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#include "backend/torch/errors.h"
#include "base/fork.h"
#include "collectives/gloo/address_book.h"

namespace shoal::torch_adapter {
namespace {

namespace py = pybind11;

// A wait that times out closes all of a context's connections, so none may.
constexpr std::chrono::milliseconds kNever = std::chrono::years(10);

template <typename Body>
auto Catching(Body body) -> absl::StatusOr<decltype(body())> {
  try {
    return body();
  } catch (const std::exception&) {
    return CaughtError(absl::StatusCode::kUnavailable);
  }
}

// As much of a store as Gloo uses.
class AddressStore final : public c10d::Store {
 public:
  using Bytes = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  explicit AddressStore(std::shared_ptr<AddressBook> addresses)
      : addresses_(std::move(addresses)) {}

  c10::intrusive_ptr<Store> clone() override {
    return c10::make_intrusive<AddressStore>(addresses_);
  }

  void set(const std::string& key, const Bytes& value) override {
    addresses_->Set(key, {value.begin(), value.end()});
  }

  Bytes get(const std::string& key) override {
    const absl::StatusOr<std::string> value = addresses_->Get(key);
    if (!value.ok()) throw std::runtime_error(std::string(value.status().message()));
    return {value->begin(), value->end()};
  }

  void wait(const Keys& keys) override {
    for (const std::string& key : keys) get(key);
  }
  void wait(const Keys& keys, const std::chrono::milliseconds& /*timeout*/) override { wait(keys); }

  int64_t add(const std::string& /*key*/, int64_t /*value*/) override { Refuse("add"); }
  bool deleteKey(const std::string& /*key*/) override { Refuse("deleteKey"); }
  bool check(const Keys& /*keys*/) override { Refuse("check"); }
  int64_t getNumKeys() override { Refuse("getNumKeys"); }

 private:
  [[noreturn]] static void Refuse(const std::string& method) {
    throw std::runtime_error("this torch's Gloo needs Store::" + method + ", which Shoal's lacks");
  }

  const std::shared_ptr<AddressBook> addresses_;
};

class TorchRequest final : public Network::Request {
 public:
  explicit TorchRequest(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  absl::StatusOr<bool> Wait() override {
    return Catching([&] { return work_->wait(kNever); });
  }

  // For Gloo's sends and receives this ends only the wait.
  void Wake() override { work_->abort(); }

 private:
  const c10::intrusive_ptr<c10d::Work> work_;
};

// A weak pointer to this lets the backend be destroyed, which c10's own would not.
using SharedBackend = std::shared_ptr<const c10::intrusive_ptr<c10d::Backend>>;

class TorchNetwork final : public Network {
 public:
  explicit TorchNetwork(SharedBackend gloo) : gloo_(std::move(gloo)) {}

  absl::StatusOr<std::unique_ptr<Request>> Send(int peer, int tag,
                                                absl::Span<std::byte> data) override {
    return Post(&c10d::Backend::send, peer, tag, data);
  }

  absl::StatusOr<std::unique_ptr<Request>> Receive(int peer, int tag,
                                                   absl::Span<std::byte> data) override {
    return Post(&c10d::Backend::recv, peer, tag, data);
  }

 private:
  absl::StatusOr<std::unique_ptr<Request>> Post(decltype(&c10d::Backend::send) method, int peer,
                                                int tag, absl::Span<std::byte> data) {
    return Catching([&]() -> std::unique_ptr<Request> {
      // A profile shows the call, not the messages that it is made of.
      const at::DisableRecordFunctionGuard unrecorded;
      std::vector<at::Tensor> tensors = {at::from_blob(data.data(), {std::ssize(data)}, at::kByte)};
      return std::make_unique<TorchRequest>(((**gloo_).*method)(tensors, peer, tag));
    });
  }

  const SharedBackend gloo_;
};

// A device has a thread that wakes 100 times a second, so all groups on an interface share one. It
// is found through a backend that has it, as keeping the Python object would keep the thread too.
class LiveBackends {
 public:
  SharedBackend Find(const std::string& interface) {
    const std::lock_guard lock(mutex_);
    std::erase_if(backends_, [](const auto& entry) { return entry.second.expired(); });
    const auto found = backends_.find(interface);
    return found != backends_.end() ? found->second.lock() : nullptr;
  }

  void Add(const std::string& interface, const SharedBackend& backend) {
    const std::lock_guard lock(mutex_);
    backends_.emplace(interface, backend);
  }

 private:
  std::mutex mutex_;
  std::multimap<std::string, SharedBackend::weak_type> backends_;
};

py::object DevicesFor(const py::object& gloo_class, const std::string& interface) {
  if (const auto sibling = PerProcess<LiveBackends>().Find(interface)) {
    return py::cast(*sibling).attr("options").attr("_devices");
  }
  // A lazy device would look for addresses after the group has formed.
  return py::make_tuple(interface.empty()
                            ? gloo_class.attr("create_default_device")(py::arg("lazy_init") = false)
                            : gloo_class.attr("create_device")(py::arg("interface") = interface,
                                                               py::arg("lazy_init") = false));
}

}  // namespace

// ProcessGroupGloo's header includes Gloo's, which torch does not ship. So Python makes it.
absl::StatusOr<std::unique_ptr<Network>> ConnectTorchGloo(
    const std::shared_ptr<AddressBook>& addresses, int rank, int size, Duration timeout) {
  return Catching([&]() -> std::unique_ptr<Network> {
    const c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<AddressStore>(addresses);
    const py::gil_scoped_acquire gil;
    const py::object gloo_class = py::module_::import("torch.distributed").attr("ProcessGroupGloo");
    const py::object options = gloo_class.attr("_Options")();
    options.attr("_devices") = DevicesFor(gloo_class, addresses->interface());
    options.attr("_timeout") = timeout;
    options.attr("_threads") = 1;  // They run Gloo's collectives, which Shoal never calls.
    // In two steps, since calling the class gives Shoal's backend where that stands in for Gloo.
    const py::object gloo = gloo_class.attr("__new__")(gloo_class);
    gloo.attr("__init__")(store, rank, size, options);
    SharedBackend backend = std::make_shared<c10::intrusive_ptr<c10d::Backend>>(
        c10::intrusive_ptr<c10d::Backend>::unsafe_reclaim_from_nonowning(
            gloo.cast<c10d::Backend*>()));
    PerProcess<LiveBackends>().Add(addresses->interface(), backend);
    return std::make_unique<TorchNetwork>(std::move(backend));
  });
}

}  // namespace shoal::torch_adapter
