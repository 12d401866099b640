#include "backend/torch/successor_store.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backend/torch/errors.h"
#include "base/status.h"
#include "base/unique_fd.h"
#include "base/wire.h"

namespace shoal::torch_adapter {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

// A TCP socket on which `action`, which is bind or connect, has succeeded.
absl::StatusOr<UniqueFd> OpenTcpSocket(const std::string& host, uint16_t port,
                                       int (*action)(int, const sockaddr*, socklen_t)) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    return absl::UnavailableError(absl::StrCat("\"", host, "\" is not an address"));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> address(found, freeaddrinfo);
  UniqueFd fd(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!fd.valid() ||
      (action(fd.get(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINTR)) {
    return ErrnoError(absl::StrCat("opening the group's store at ", host, ", port ", port));
  }
  return fd;
}

// A TCPStore's client that connects when it is first used. Thread-safe.
class LazyTcpStore final : public c10d::Store {
 public:
  using Bytes = std::vector<uint8_t>;
  using Keys = std::vector<std::string>;

  // `server` is kept alive. It is null in other processes than its own.
  LazyTcpStore(std::string host, uint16_t port, std::chrono::milliseconds timeout, StorePtr server)
      : Store(timeout), host_(std::move(host)), port_(port), server_(std::move(server)) {}

  StorePtr clone() override {
    return c10::make_intrusive<LazyTcpStore>(host_, port_, timeout_, server_);
  }

  void setTimeout(const std::chrono::milliseconds& timeout) override {
    const std::lock_guard lock(mutex_);
    timeout_ = timeout;
    if (client_) client_->setTimeout(timeout);
  }

  void set(const std::string& key, const Bytes& value) override { Client().set(key, value); }
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override {
    return Client().compareSet(key, expected, desired);
  }
  Bytes get(const std::string& key) override { return Client().get(key); }
  int64_t add(const std::string& key, int64_t value) override { return Client().add(key, value); }
  bool deleteKey(const std::string& key) override { return Client().deleteKey(key); }
  bool check(const Keys& keys) override { return Client().check(keys); }
  int64_t getNumKeys() override { return Client().getNumKeys(); }
  Keys listKeys() override { return Client().listKeys(); }
  void wait(const Keys& keys) override { Client().wait(keys); }
  void wait(const Keys& keys, const std::chrono::milliseconds& timeout) override {
    Client().wait(keys, timeout);
  }

  bool hasExtendedApi() const override { return true; }
  void append(const std::string& key, const Bytes& value) override { Client().append(key, value); }
  std::vector<Bytes> multiGet(const Keys& keys) override { return Client().multiGet(keys); }
  void multiSet(const Keys& keys, const std::vector<Bytes>& values) override {
    Client().multiSet(keys, values);
  }
  void queuePush(const std::string& key, const Bytes& value) override {
    Client().queuePush(key, value);
  }
  Bytes queuePop(const std::string& key, bool block) override {
    return Client().queuePop(key, block);
  }
  int64_t queueLen(const std::string& key) override { return Client().queueLen(key); }

 private:
  c10d::Store& Client() {
    const std::lock_guard lock(mutex_);
    if (!client_) {
      // The server was there, so a refusal means that it has died. Torch would wait for it to
      // start.
      ThrowIfStoreError(OpenTcpSocket(host_, port_, connect).status());
      client_ = c10::make_intrusive<c10d::TCPStore>(
          host_, c10d::TCPStoreOptions{.port = port_, .waitWorkers = false, .timeout = timeout_});
    }
    return *client_;
  }

  const std::string host_;
  const uint16_t port_;
  const StorePtr server_;
  std::mutex mutex_;
  StorePtr client_;
};

// Torch clones a shrunk group's store, which a store that is written in Python may not support.
class SharedWhenCloned final : public c10d::PrefixStore {
 public:
  using PrefixStore::PrefixStore;

  StorePtr clone() override { return c10::make_intrusive<SharedWhenCloned>(prefix_, store_); }
};

}  // namespace

StorePtr WithoutPrefixes(StorePtr store) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  return prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : std::move(store);
}

bool IsTcpStore(const c10d::Store& store) {
  return dynamic_cast<const c10d::TCPStore*>(&store) != nullptr ||
         dynamic_cast<const LazyTcpStore*>(&store) != nullptr;
}

SuccessorStore::SuccessorStore(StorePtr old_store)
    : old_store_(WithoutPrefixes(std::move(old_store))) {}

absl::StatusOr<std::string> SuccessorStore::Announce(const std::string& host) {
  if (!IsTcpStore(*old_store_)) return "";
  // Left to itself, the server would listen on every interface.
  SHOAL_ASSIGN_OR_RETURN(const UniqueFd listener, OpenTcpSocket(host, 0, bind));
  sockaddr_in6 address = {};  // A sockaddr_in has its port in the same place.
  socklen_t size = sizeof address;
  if (getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return ErrnoError("serving the new group's store");
  }
  const uint16_t port = ntohs(address.sin6_port);
  try {
    server_ = c10::make_intrusive<c10d::TCPStore>(
        host, c10d::TCPStoreOptions{.port = port,
                                    .isServer = true,
                                    .waitWorkers = false,
                                    .timeout = old_store_->getTimeout(),
                                    .masterListenFd = fcntl(listener.get(), F_DUPFD_CLOEXEC, 0)});
  } catch (const std::exception&) {
    return Annotate("serving the new group's store", CaughtError(absl::StatusCode::kInternal));
  }
  return Encode(host, port);
}

StorePtr SuccessorStore::Open(const std::string& announcement, const Token& run) const {
  const std::string prefix = "shoal/" + run.ToHex();
  std::string host;
  uint16_t port = 0;
  if (!Decode(announcement, host, port))
    return c10::make_intrusive<SharedWhenCloned>(prefix, old_store_);
  return c10::make_intrusive<c10d::PrefixStore>(
      prefix, c10::make_intrusive<LazyTcpStore>(host, port, old_store_->getTimeout(), server_));
}

}  // namespace shoal::torch_adapter
