#include "collectives/gloo/gloo_network.h"

#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <chrono>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/fork.h"
#include "collectives/gloo/address_book.h"

namespace shoal {
namespace {

// A wait that times out closes all of a context's connections, so none may.
constexpr std::chrono::milliseconds kNever = std::chrono::years(10);

template <typename Body>
auto Catching(Body body) -> absl::StatusOr<decltype(body())> {
  try {
    return body();
  } catch (const std::exception& error) {
    return absl::UnavailableError(error.what());
  }
}

class GlooStore final : public gloo::rendezvous::Store {
 public:
  explicit GlooStore(AddressBook& addresses) : addresses_(addresses) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    addresses_.Set(key, {data.begin(), data.end()});
  }

  std::vector<char> get(const std::string& key) override {
    const absl::StatusOr<std::string> value = addresses_.Get(key);
    if (!value.ok()) throw std::runtime_error(std::string(value.status().message()));
    return {value->begin(), value->end()};
  }

  using Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  AddressBook& addresses_;
};

class GlooRequest final : public Network::Request {
 public:
  GlooRequest(std::unique_ptr<gloo::transport::UnboundBuffer> buffer, bool sends)
      : buffer_(std::move(buffer)), sends_(sends) {}

  absl::StatusOr<bool> Wait() override {
    return Catching([&] { return sends_ ? buffer_->waitSend(kNever) : buffer_->waitRecv(kNever); });
  }

  void Wake() override { sends_ ? buffer_->abortWaitSend() : buffer_->abortWaitRecv(); }

 private:
  const std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
  const bool sends_;
};

// A device has a thread that wakes 100 times a second, so all groups on an interface share one.
class Devices {
 public:
  std::shared_ptr<gloo::transport::Device> For(const std::string& interface) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<gloo::transport::Device> device = devices_[interface].lock();
    if (device != nullptr) return device;
    gloo::transport::tcp::attr where;
    where.iface = interface;
    devices_[interface] = device = gloo::transport::tcp::CreateDevice(where);
    return device;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<gloo::transport::Device>> devices_;
};

class GlooNetwork final : public Network {
 public:
  GlooNetwork(AddressBook& addresses, int rank, int size, Duration timeout) : context_(rank, size) {
    std::shared_ptr<gloo::transport::Device> device =
        PerProcess<Devices>().For(addresses.interface());
    GlooStore store(addresses);
    context_.setTimeout(std::chrono::ceil<std::chrono::milliseconds>(timeout));
    context_.connectFullMesh(store, device);
  }

  absl::StatusOr<std::unique_ptr<Request>> Send(int peer, int tag,
                                                absl::Span<std::byte> data) override {
    return Post(true, peer, tag, data);
  }

  absl::StatusOr<std::unique_ptr<Request>> Receive(int peer, int tag,
                                                   absl::Span<std::byte> data) override {
    return Post(false, peer, tag, data);
  }

 private:
  absl::StatusOr<std::unique_ptr<Request>> Post(bool sends, int peer, int tag,
                                                absl::Span<std::byte> data) {
    return Catching([&]() -> std::unique_ptr<Request> {
      auto buffer = context_.createUnboundBuffer(data.data(), data.size());
      sends ? buffer->send(peer, tag) : buffer->recv(peer, tag);
      return std::make_unique<GlooRequest>(std::move(buffer), sends);
    });
  }

  gloo::rendezvous::Context context_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Network>> ConnectGloo(const std::shared_ptr<AddressBook>& addresses,
                                                     int rank, int size, Duration timeout) {
  return Catching([&]() -> std::unique_ptr<Network> {
    return std::make_unique<GlooNetwork>(*addresses, rank, size, timeout);
  });
}

}  // namespace shoal
