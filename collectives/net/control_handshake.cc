#include "collectives/net/control_handshake.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <list>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/wire.h"

namespace shoal::net {
namespace {

// Connections that have yet to show a token, beyond one for each rank. The oldest make room.
constexpr size_t kMostStrangers = 64;

// A rank that is this late in connecting is called in turn, to find whether it still lives.
constexpr Duration kProbeDelay = std::chrono::milliseconds(200);

constexpr size_t kHelloBytes = sizeof(Token) + sizeof(int);

UninheritedFd OpenSocket(int family) {
  return UninheritedFd::Open(
      [family] { return socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
}

std::vector<ControlAddress> CandidateAddresses(const std::string& interface) {
  std::vector<ControlAddress> found;
  const auto add = [&](const sockaddr* address) {
    if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) {
      return;
    }
    const size_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(found.emplace_back(ControlAddress{Token::Random(), size}).get(), address, size);
  };
  if (ifaddrs* all = nullptr; !interface.empty() && getifaddrs(&all) == 0) {
    for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
      if (interface == entry->ifa_name) add(entry->ifa_addr);
    }
    freeifaddrs(all);
  }
  if (!interface.empty()) return found;
  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  for (const char* name : {static_cast<const char*>(host.data()), "127.0.0.1"}) {
    const addrinfo hints = {.ai_socktype = SOCK_STREAM};
    addrinfo* all = nullptr;
    if (getaddrinfo(name, nullptr, &hints, &all) != 0) continue;
    for (const addrinfo* entry = all; entry != nullptr; entry = entry->ai_next) add(entry->ai_addr);
    freeaddrinfo(all);
  }
  return found;
}

bool IsLoopback(ControlAddress& address) {
  if (address.get()->sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<sockaddr_in6*>(address.get())->sin6_addr);
  }
  return ntohl(reinterpret_cast<sockaddr_in*>(address.get())->sin_addr.s_addr) >> 24 == 127;
}

class Handshake {
 public:
  Handshake(ControlListener& listener, std::vector<ControlAddress> addresses,
            const Topology& topology, const RankNames& names)
      : listener_(listener),
        addresses_(std::move(addresses)),
        topology_(topology),
        names_(names),
        sockets_(topology.size()) {}

  std::vector<int> Missing() const {
    std::vector<int> missing;
    for (int rank = 0; rank < topology_.size(); ++rank) {
      if (!topology_.IsNeighbour(rank) && !sockets_[rank].valid()) missing.push_back(rank);
    }
    return missing;
  }

  // The higher rank, unless just one of the two has a loopback address, which the other can't
  // reach.
  bool Dials(int peer) {
    const bool own = IsLoopback(listener_.address);
    return own != IsLoopback(addresses_[peer]) ? own : peer < topology_.rank();
  }

  absl::Status Dial(int peer) {
    if (IsLoopback(addresses_[peer]) && !IsLoopback(listener_.address)) return absl::OkStatus();
    ControlAddress& address = addresses_[peer];
    if (address.get()->sa_family == AF_INET6) {  // A link's number differs between machines.
      reinterpret_cast<sockaddr_in6*>(address.get())->sin6_scope_id =
          reinterpret_cast<sockaddr_in6*>(listener_.address.get())->sin6_scope_id;
    }
    UninheritedFd socket = OpenSocket(address.get()->sa_family);
    if (!socket.valid()) return ErrnoError("opening a socket");
    const auto size = static_cast<socklen_t>(std::min(address.size, sizeof address.storage));
    if (connect(socket.get(), address.get(), size) != 0 && errno != EINPROGRESS) {
      return Lost(peer, errno);
    }
    pending_.push_back({std::move(socket), peer, /*greets=*/Dials(peer)});
    return absl::OkStatus();
  }

  // Waits for a moment, and does what can be done.
  absl::Status Step() {
    std::vector<pollfd> watched = {{listener_.socket.get(), POLLIN}};
    for (const Pending& p : pending_) {
      watched.push_back({p.socket.get(), static_cast<int16_t>(p.greets ? POLLOUT : POLLIN)});
    }
    if (poll(watched.data(), watched.size(), kWatchInterval / std::chrono::milliseconds(1)) <= 0) {
      return absl::OkStatus();
    }
    auto next = pending_.begin();
    for (size_t i = 1; i < watched.size(); ++i, ++next) {
      if (watched[i].revents != 0) SHOAL_RETURN_IF_ERROR(Advance(*next));
    }
    pending_.remove_if([](const Pending& p) { return !p.socket.valid(); });
    return watched[0].revents != 0 ? Accept() : absl::OkStatus();
  }

  std::vector<UninheritedFd> TakeSockets() { return std::move(sockets_); }

 private:
  struct Pending {
    UninheritedFd socket;
    std::optional<int> dialled;  // Nothing if it was accepted.
    bool greets = false;         // Once it has connected.
    std::string hello;
  };

  absl::Status Accept() {
    UninheritedFd socket = UninheritedFd::Open([&] {
      return accept4(listener_.socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    });
    if (!socket.valid()) {
      return errno == EMFILE || errno == ENFILE ? ErrnoError("accepting a peer") : absl::OkStatus();
    }
    const auto accepted = [](const Pending& p) { return !p.dialled; };
    if (std::cmp_greater(std::ranges::count_if(pending_, accepted),
                         sockets_.size() + kMostStrangers)) {
      pending_.erase(std::ranges::find_if(pending_, accepted));
    }
    pending_.push_back({std::move(socket)});
    return absl::OkStatus();
  }

  bool Greet(const Pending& p, int peer) const {
    const std::string hello = Encode(addresses_[peer].token, topology_.rank());
    return send(p.socket.get(), hello.data(), hello.size(), MSG_NOSIGNAL) == std::ssize(hello);
  }

  absl::Status Advance(Pending& p) {
    if (std::exchange(p.greets, false)) {
      return Greet(p, *p.dialled) ? absl::OkStatus() : Lost(*p.dialled, errno);
    }
    std::array<char, kHelloBytes> room = {};
    const ssize_t got = recv(p.socket.get(), room.data(), kHelloBytes - p.hello.size(), 0);
    const int error = got < 0 ? errno : ECONNRESET;
    if (error == EAGAIN || error == EINTR) return absl::OkStatus();
    if (got > 0 && p.hello.append(room.data(), got).size() < kHelloBytes) return absl::OkStatus();

    Token token;
    int peer = 0;
    const bool known = Decode(p.hello, token, peer) && token == listener_.address.token &&
                       peer >= 0 && peer < topology_.size() && !topology_.IsNeighbour(peer) &&
                       !sockets_[peer].valid();
    if (known && (p.dialled ? peer == *p.dialled : Greet(p, peer))) {
      const int on = 1;
      setsockopt(p.socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
      sockets_[peer] = std::move(p.socket);
    }
    p.socket = {};
    // A rank closes its listener only when it has been answered, or has given up.
    return p.dialled && !sockets_[*p.dialled].valid() ? Lost(*p.dialled, error) : absl::OkStatus();
  }

  absl::Status Lost(int peer, int error) {
    std::array<char, NI_MAXHOST> host = {};
    getnameinfo(addresses_[peer].get(), sizeof addresses_[peer].storage, host.data(), host.size(),
                nullptr, 0, NI_NUMERICHOST);
    return Failure{
        .kind = Failure::Kind::kDied,
        .ranks = names_.Global({peer}),
        .text = absl::StrCat(
            names_[peer], " died while the group was forming, or ", names_[topology_.rank()],
            " can't reach it at ", host.data(), ": ", std::generic_category().message(error),
            "\nSet GLOO_SOCKET_IFNAME to an interface that the other machines can reach")}
        .ToStatus();
  }

  ControlListener& listener_;
  std::vector<ControlAddress> addresses_;
  const Topology& topology_;
  const RankNames& names_;
  std::vector<UninheritedFd> sockets_;
  std::list<Pending> pending_;
};

}  // namespace

absl::StatusOr<ControlListener> ControlListener::Open(const std::string& interface) {
  absl::Status problem = absl::UnavailableError("the interface " + interface + " has no address");
  for (ControlAddress& address : CandidateAddresses(interface)) {
    UninheritedFd socket = OpenSocket(address.get()->sa_family);
    auto size = static_cast<socklen_t>(address.size);
    if (socket.valid() && bind(socket.get(), address.get(), size) == 0 &&
        listen(socket.get(), SOMAXCONN) == 0 &&
        getsockname(socket.get(), address.get(), &size) == 0) {
      return ControlListener{std::move(socket), address};
    }
    problem = ErrnoError("listening for other machines");
  }
  return problem;
}

absl::StatusOr<std::vector<UninheritedFd>> ShakeHands(
    ControlListener& listener, std::vector<ControlAddress> addresses, const Topology& topology,
    const RankNames& names, Duration timeout, absl::FunctionRef<absl::Status()> check,
    const std::function<absl::Status(absl::Status)>& on_error) {
  Handshake handshake(listener, std::move(addresses), topology, names);
  const auto dial = [&](bool probes) {
    for (const int peer : handshake.Missing()) {
      if (handshake.Dials(peer) != probes) SHOAL_RETURN_IF_ERROR(handshake.Dial(peer));
    }
    return absl::OkStatus();
  };
  absl::Status status = dial(/*probes=*/false);
  const Deadline deadline = Deadline::After(timeout);
  Deadline probe_at = Deadline::After(kProbeDelay);
  Deadline check_at = Deadline::After(kWatchInterval);
  for (std::vector<int> missing; status.ok() && !(missing = handshake.Missing()).empty();) {
    if (deadline.Expired()) {
      status = TimeoutError(names, missing, timeout, "connect", "",
                            "Set GLOO_SOCKET_IFNAME to an interface that all machines can reach");
    } else if (probe_at.Expired()) {
      probe_at = Deadline::Never();
      status = dial(/*probes=*/true);
    } else if (check_at.Expired()) {
      status = check();
      check_at = Deadline::After(kWatchInterval);
    } else {
      status = handshake.Step();
    }
  }
  if (status.ok()) return handshake.TakeSockets();
  return on_error ? on_error(status) : status;
}

}  // namespace shoal::net
