#ifndef SHOAL_COLLECTIVES_NET_CONTROL_CONNECTIONS_H_
#define SHOAL_COLLECTIVES_NET_CONTROL_CONNECTIONS_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "base/fork.h"
#include "collectives/net/request.h"

namespace shoal::net {

// Shoal's own TCP connections, one to each rank on another machine, and the thread that serves
// them. They carry what a thread that waits in Gloo could not hear: goodbyes, the frames of
// messages, and the notes of a shrink. No child process inherits them, so they close when their
// rank dies. An idle group costs nothing, as the thread sleeps until a packet comes. Thread-safe.
// Only Wait and the destructor wait.
class ControlConnections {
 public:
  // One non-blocking socket for each rank, or none for a rank of this machine.
  explicit ControlConnections(std::vector<UninheritedFd> sockets);
  ControlConnections(const ControlConnections&) = delete;
  ControlConnections& operator=(const ControlConnections&) = delete;

  // Gives packets that are still queued a moment to leave. A connection that has not delivered its
  // notes by then stays open, as its peer would take the closing for this rank's death.
  ~ControlConnections();

  // The thread calls `on_failure` for a goodbye that brings one, before Goodbye shows it.
  absl::Status Start(std::function<void(const absl::Status&)> on_failure);

  // Tells every peer the group's failure, or how many collectives this rank has begun. Only the
  // first call counts.
  void SayGoodbye(uint64_t calls, const absl::Status& failure);

  // The calls in `peer`'s goodbye, and whether its connection has closed. By the time that either
  // shows, all of its packets can be received.
  std::optional<uint64_t> Goodbye(int peer) const;
  bool Closed(int peer) const;

  // Packets keep their order. Inject makes one seem to have come from `peer`.
  void Send(int peer, absl::string_view packet);
  void Inject(int peer, std::string packet);
  bool Receive(int peer, std::string& packet);

  // Reports of calls on GPUs, apart from those packets. Each is taken once, with its sender.
  void SendReport(int peer, absl::string_view report);
  std::vector<std::pair<int, std::string>> TakeReports();

  // The same for the notes of a BroadcastLog, which are received with their senders.
  void SendNote(int peer, absl::string_view note);
  std::vector<std::pair<int, std::string>> TakeNotes();

  // The first call asks `peer`'s thread for an answer. True once that has come.
  bool Ping(int peer);

  // AskForCalls asks `peer`'s thread how many collectives its rank has begun, and CallsOf has the
  // answer once that has come. This rank's own answer is `counter()`, which is called under a lock.
  void AskForCalls(int peer);
  std::optional<uint64_t> CallsOf(int peer) const;
  void SetCallCounter(std::function<uint64_t()> counter);

  // The address, as a number, at which other machines have reached this one.
  std::string OwnHost() const;

  // `listener` is called, under a lock, whenever there are new packets to receive.
  void SetListener(std::function<void()> listener);

  // Request::Wait, but woken within two kWatchIntervals, so that the caller can check for a
  // failure, its deadline and Ctrl-C: a wait in Gloo that times out ruins every connection. For one
  // thread at a time.
  bool Wait(Request& request);

 private:
  enum class PacketType : uint8_t {
    kGoodbye,
    kFrame,
    kReport,
    kNote,
    kPing,
    kPong,
    kAskForCalls,
    kCalls
  };

  struct Peer {
    UninheritedFd socket;
    std::string unsent;
    std::string unparsed;  // The thread's own.
    std::list<std::string> packets;
    std::atomic<bool> has_packets{false};  // Spares a poll the lock.
    std::optional<uint64_t> goodbye;
    std::optional<uint64_t> calls;
    bool closed = false;
    bool sent_notes = false;
    bool pinged = false;
    bool answered = false;

    bool open() const { return socket.valid() && !closed; }
  };

  void Serve();
  void Read(int peer);
  void Dispatch(int peer, PacketType type, std::string body);

  // These need the lock.
  void Queue(Peer& peer, PacketType type, absl::string_view body);
  static void Write(Peer& peer);
  void WakeThread() const;

  std::function<void(const absl::Status&)> on_failure_;
  UninheritedFd wake_;  // An eventfd.

  mutable std::mutex mutex_;
  std::vector<Peer> peers_;
  std::vector<std::pair<int, std::string>> notes_;
  std::function<void()> listener_;
  std::function<uint64_t()> call_counter_;
  std::vector<std::pair<int, std::string>> reports_;
  bool said_goodbye_ = false;
  Request* awaited_ = nullptr;
  bool new_wait_ = false;  // Since the thread's last tick.
  bool ticking_ = false;
  std::optional<Deadline> stop_by_;
  std::thread thread_;
};

}  // namespace shoal::net

#endif  // SHOAL_COLLECTIVES_NET_CONTROL_CONNECTIONS_H_
