#include "collectives/net/control_connections.h"

#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <utility>

#include "base/failure.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/thread.h"
#include "base/wire.h"

namespace shoal::net {
namespace {

// Only a peer that has stopped reading makes a rank wait this long to leave.
constexpr Duration kLongestLinger = std::chrono::milliseconds(600);

constexpr int kTickMilliseconds = kWatchInterval / std::chrono::milliseconds(1);

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

// The bytes that the peer's kernel has not acknowledged.
int Undelivered(const UninheritedFd& socket) {
  int bytes = 0;
  ioctl(socket.get(), SIOCOUTQ, &bytes);
  return bytes;
}

// For how long the kernel tries to deliver before it closes the connection. 0 is its default.
void SetPatience(const UninheritedFd& socket, int milliseconds) {
  setsockopt(socket.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof milliseconds);
}

// Connections that outlive their groups, until their peers close them.
struct KeptSockets {
  std::mutex mutex;
  std::vector<UninheritedFd> sockets;
};

bool ClosedByPeer(const UninheritedFd& socket) {
  pollfd entry = {socket.get(), POLLRDHUP};
  return poll(&entry, 1, 0) > 0;
}

}  // namespace

ControlConnections::ControlConnections(std::vector<UninheritedFd> sockets)
    : peers_(sockets.size()) {
  for (size_t peer = 0; peer < sockets.size(); ++peer) {
    // A cut link must not pass for a death, however long it lasts.
    if (sockets[peer].valid()) SetPatience(sockets[peer], INT_MAX);
    peers_[peer].socket = std::move(sockets[peer]);
  }
}

ControlConnections::~ControlConnections() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stop_by_ = Deadline::After(kLongestLinger);
    WakeThread();
  }
  thread_.join();

  auto& kept = PerProcess<KeptSockets>();
  const std::lock_guard lock(kept.mutex);
  for (Peer& peer : peers_) {
    if (!peer.open()) continue;
    if (peer.sent_notes && (!peer.unsent.empty() || Undelivered(peer.socket) > 0)) {
      kept.sockets.push_back(std::move(peer.socket));
    } else {
      SetPatience(peer.socket, 0);
    }
  }
  std::erase_if(kept.sockets, ClosedByPeer);
}

absl::Status ControlConnections::Start(std::function<void(const absl::Status&)> on_failure) {
  on_failure_ = std::move(on_failure);
  wake_ = UninheritedFd::Open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  if (!wake_.valid()) return ErrnoError("making an eventfd");
  SHOAL_ASSIGN_OR_RETURN(thread_, StartThread("shoal-control", [this] { Serve(); }));
  return absl::OkStatus();
}

void ControlConnections::SayGoodbye(uint64_t calls, const absl::Status& failure) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(said_goodbye_, true)) return;
  const std::string body = Encode(calls) + (failure.ok() ? "" : EncodeError(failure));
  for (Peer& peer : peers_) Queue(peer, PacketType::kGoodbye, body);
}

std::optional<uint64_t> ControlConnections::Goodbye(int peer) const {
  const std::lock_guard lock(mutex_);
  return peers_[peer].goodbye;
}

bool ControlConnections::Closed(int peer) const {
  const std::lock_guard lock(mutex_);
  return peers_[peer].closed;
}

void ControlConnections::Send(int peer, absl::string_view packet) {
  const std::lock_guard lock(mutex_);
  Queue(peers_[peer], PacketType::kFrame, packet);
}

void ControlConnections::Inject(int peer, std::string packet) {
  const std::lock_guard lock(mutex_);
  peers_[peer].packets.push_back(std::move(packet));
  peers_[peer].has_packets.store(true);
  if (listener_) listener_();
}

bool ControlConnections::Receive(int peer, std::string& packet) {
  Peer& from = peers_[peer];
  if (!from.has_packets.load()) return false;
  const std::lock_guard lock(mutex_);
  if (from.packets.empty()) return false;
  packet = std::move(from.packets.front());
  from.packets.pop_front();
  from.has_packets.store(!from.packets.empty());
  return true;
}

void ControlConnections::SendReport(int peer, absl::string_view report) {
  const std::lock_guard lock(mutex_);
  Queue(peers_[peer], PacketType::kReport, report);
}

std::vector<std::pair<int, std::string>> ControlConnections::TakeReports() {
  const std::lock_guard lock(mutex_);
  return std::exchange(reports_, {});
}

void ControlConnections::SendNote(int peer, absl::string_view note) {
  const std::lock_guard lock(mutex_);
  peers_[peer].sent_notes = true;
  Queue(peers_[peer], PacketType::kNote, note);
}

std::vector<std::pair<int, std::string>> ControlConnections::TakeNotes() {
  const std::lock_guard lock(mutex_);
  return std::exchange(notes_, {});
}

bool ControlConnections::Ping(int peer) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(peers_[peer].pinged, true)) Queue(peers_[peer], PacketType::kPing, "");
  return peers_[peer].answered;
}

void ControlConnections::AskForCalls(int peer) {
  const std::lock_guard lock(mutex_);
  peers_[peer].calls.reset();
  Queue(peers_[peer], PacketType::kAskForCalls, "");
}

std::optional<uint64_t> ControlConnections::CallsOf(int peer) const {
  const std::lock_guard lock(mutex_);
  return peers_[peer].calls ? peers_[peer].calls : peers_[peer].goodbye;
}

void ControlConnections::SetCallCounter(std::function<uint64_t()> counter) {
  const std::lock_guard lock(mutex_);
  call_counter_ = std::move(counter);
}

std::string ControlConnections::OwnHost() const {
  std::array<char, NI_MAXHOST> host = {};
  for (const Peer& peer : peers_) {
    sockaddr_storage storage = {};
    auto* const address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    if (getsockname(peer.socket.get(), address, &size) == 0 &&
        getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
      break;
    }
  }
  return host.data();
}

void ControlConnections::SetListener(std::function<void()> listener) {
  const std::lock_guard lock(mutex_);
  listener_ = std::move(listener);
}

bool ControlConnections::Wait(Request& request) {
  if (request.ended()) return true;
  std::unique_lock lock(mutex_);
  awaited_ = &request;
  new_wait_ = true;
  if (!std::exchange(ticking_, true)) WakeThread();
  lock.unlock();
  const bool ended = request.Wait();
  lock.lock();
  awaited_ = nullptr;
  return ended;
}

void ControlConnections::Queue(Peer& peer, PacketType type, absl::string_view body) {
  if (!peer.open()) return;
  const bool backed_up = !peer.unsent.empty();
  peer.unsent += Encode(type, body);
  if (backed_up) return;
  Write(peer);
  if (!peer.unsent.empty()) WakeThread();
}

void ControlConnections::Write(Peer& peer) {
  const ssize_t sent =
      send(peer.socket.get(), peer.unsent.data(), peer.unsent.size(), MSG_NOSIGNAL);
  // After an error, reading still finds whether the peer has said goodbye.
  if (sent >= 0 || !WouldBlock()) peer.unsent.erase(0, sent >= 0 ? sent : std::string::npos);
}

void ControlConnections::WakeThread() const { eventfd_write(wake_.get(), 1); }

void ControlConnections::Serve() {
  std::vector<pollfd> watched;
  Deadline next_tick = Deadline::After(kWatchInterval);
  std::unique_lock lock(mutex_);
  while (true) {
    // Ticking for one more interval spares a steady stream of waits from waking this thread.
    if (ticking_ && next_tick.Expired()) {
      if (awaited_ != nullptr && !new_wait_) awaited_->Wake();
      ticking_ = std::exchange(new_wait_, false) || awaited_ != nullptr;
      next_tick = Deadline::After(kWatchInterval);
    }
    bool backed_up = false;
    watched.clear();
    for (Peer& peer : peers_) {
      if (!peer.open()) continue;
      if (!peer.unsent.empty()) Write(peer);
      // Closing a socket that has unread input resets it, and drops what it has not delivered.
      backed_up |= !peer.unsent.empty() || (stop_by_ && Undelivered(peer.socket) > 0);
      watched.push_back({peer.socket.get(),
                         static_cast<int16_t>(peer.unsent.empty() ? POLLIN : POLLIN | POLLOUT)});
    }
    if (stop_by_ && (!backed_up || stop_by_->Expired())) return;
    watched.push_back({wake_.get(), POLLIN});
    const int limit = stop_by_ ? 1 : ticking_ ? kTickMilliseconds : -1;
    lock.unlock();

    poll(watched.data(), watched.size(), limit);
    const pollfd* entry = watched.data();
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      // Only this thread closes a peer, so they are those of the list.
      if (peers_[peer].open() && (entry++->revents & ~POLLOUT) != 0) Read(peer);
    }
    if (eventfd_t count = 0; entry->revents != 0) eventfd_read(wake_.get(), &count);
    lock.lock();
  }
}

void ControlConnections::Read(int peer) {
  Peer& from = peers_[peer];
  std::array<char, 80 << 10> room;  // Enough for the largest eager message.
  const ssize_t got = recv(from.socket.get(), room.data(), room.size(), 0);
  if (got < 0 && WouldBlock()) return;
  if (got <= 0) {
    const std::lock_guard lock(mutex_);
    from.closed = true;
    return;
  }
  from.unparsed.append(room.data(), got);
  absl::string_view rest = from.unparsed;
  PacketType type = {};
  std::string body;
  for (absl::string_view next = rest; DecodePrefix(next, type, body); rest = next) {
    Dispatch(peer, type, std::exchange(body, {}));
  }
  from.unparsed.erase(0, from.unparsed.size() - rest.size());
}

void ControlConnections::Dispatch(int peer, PacketType type, std::string body) {
  if (type == PacketType::kFrame) return Inject(peer, std::move(body));
  Peer& from = peers_[peer];
  if (type == PacketType::kGoodbye || type == PacketType::kNote) {
    const int on = 1;  // The peer waits for the acknowledgement before it closes.
    setsockopt(from.socket.get(), IPPROTO_TCP, TCP_QUICKACK, &on, sizeof on);
  }
  uint64_t calls = 0;
  if (absl::string_view failure = body; type == PacketType::kGoodbye) {
    if (!DecodePrefix(failure, calls) || !failure.empty()) on_failure_(DecodeError(failure));
  }
  const std::lock_guard lock(mutex_);
  if (type == PacketType::kGoodbye) from.goodbye = calls;
  if (type == PacketType::kReport) reports_.emplace_back(peer, std::exchange(body, {}));
  if (type == PacketType::kCalls && Decode(body, calls)) from.calls = calls;
  if (type == PacketType::kAskForCalls && call_counter_) {
    Queue(from, PacketType::kCalls, Encode(call_counter_()));
  }
  if (type == PacketType::kNote) notes_.emplace_back(peer, std::move(body));
  if (type == PacketType::kPing) Queue(from, PacketType::kPong, "");
  if (type == PacketType::kPong) from.answered = true;
}

}  // namespace shoal::net
