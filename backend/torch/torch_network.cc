#include "backend/torch/torch_network.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/utils/pybind.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#include "backend/torch/errors.h"
#include "collectives/gloo/address_book.h"

namespace shoal::torch_adapter {
namespace {

namespace py = pybind11;

// A wait that times out closes all of a context's connections, so none may.
constexpr std::chrono::milliseconds kNever = std::chrono::years(10);

// Torch picks among the interfaces in GLOO_SOCKET_IFNAME by tag. Multiples of this all get the
// first, for up to ten of them, so that two ranks' messages keep their order.
constexpr int kTagStep = 2520;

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
    Check(addresses_->Set(key, {value.begin(), value.end()}));
  }

  Bytes get(const std::string& key) override {
    const absl::StatusOr<std::string> value = addresses_->Get(key);
    Check(value.status());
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
  static void Check(const absl::Status& status) {
    if (!status.ok()) throw std::runtime_error(std::string(status.message()));
  }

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

class TorchNetwork final : public Network {
 public:
  explicit TorchNetwork(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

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
      return std::make_unique<TorchRequest>(((*gloo_).*method)(tensors, peer, tag * kTagStep));
    });
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace

// ProcessGroupGloo's header includes Gloo's, which torch does not ship. So Python makes it.
absl::StatusOr<std::unique_ptr<Network>> ConnectTorchGloo(
    const std::shared_ptr<AddressBook>& addresses, int rank, int size, Duration timeout) {
  return Catching([&]() -> std::unique_ptr<Network> {
    const c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<AddressStore>(addresses);
    const py::gil_scoped_acquire gil;
    const py::object gloo = py::module_::import("torch.distributed")
                                .attr("ProcessGroupGloo")(store, rank, size, timeout);
    return std::make_unique<TorchNetwork>(
        c10::intrusive_ptr<c10d::Backend>::unsafe_reclaim_from_nonowning(
            gloo.cast<c10d::Backend*>()));
  });
}

}  // namespace shoal::torch_adapter
