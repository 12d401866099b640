#include "collectives/shm/mailroom.h"

#include <algorithm>
#include <new>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "collectives/shm/ranges.h"

namespace shoal::shm {
namespace {

// Sends up to this size complete without their receive, until the receiver holds kHeapBudget.
constexpr size_t kSmallMessage = size_t{64} << 10;
constexpr size_t kHeapBudget = size_t{64} << 20;
constexpr size_t kHeapOverhead = 128;  // So that empty messages count too.

bool Wants(const Transfer& receive, int source) {
  return receive.peer == source || receive.peer == kAnySource;
}

}  // namespace

Mailroom::Mailroom(Arena& arena) : arena_(arena) {
  for (int peer = 0; peer < arena.size(); ++peer) {
    peers_.push_back({.to = {arena, arena.rank(), peer}, .from = {arena, peer, arena.rank()}});
  }
}

void Mailroom::Post(std::shared_ptr<Transfer> transfer) {
  ++pending_;
  if (arena_.failed()) return Finish(*transfer, arena_.failure());
  if (transfer->operation == Operation::kSend) {
    Peer& peer = peers_[transfer->peer];
    if (!std::exchange(peer.ring_reserved, true)) {
      const Layout& layout = arena_.layout();
      const absl::Status status = arena_.memory().Reserve(
          layout.RingAt(arena_.rank(), transfer->peer), layout.ring_bytes());
      if (!status.ok()) {
        return Finish(*transfer, arena_.Fail(Annotate(arena_.names()[arena_.rank()], status)));
      }
    }
    peer.sends.push_back(std::move(transfer));
    return;
  }

  const auto found = std::ranges::find_if(early_, [&](const std::shared_ptr<Message>& message) {
    return message->envelope.tag == transfer->tag && Wants(*transfer, message->source);
  });
  if (found == early_.end()) return receives_.push_back(std::move(transfer));
  const std::shared_ptr<Message> message = std::move(*found);
  early_.erase(found);
  if (!Match(*message, std::move(transfer)) || message->heap == nullptr) return;
  CopyInto({message->receive->buffer.data, message->arrived}, message->heap.get());
  message->heap.reset();
  heap_bytes_ -= message->envelope.bytes + kHeapOverhead;
  if (peers_[message->source].incoming != message) Finish(*message->receive, absl::OkStatus());
}

bool Mailroom::Progress() {
  bool moved = false;
  for (int peer = 0; peer < arena_.size() && !arena_.failed(); ++peer) {
    moved |= Push(peer);
    moved |= Pull(peer);
  }
  if (arena_.failed() && pending()) EndAll(arena_.failure());
  return moved;
}

bool Mailroom::Push(int destination) {
  Peer& peer = peers_[destination];
  if (peer.sends.empty()) return false;
  // With more than one send queued, the room last seen is not all that they may need.
  size_t room = peer.to.Room(
      peer.sends.size() > 1 ? SIZE_MAX : sizeof(Envelope) + peer.sends.front()->buffer.bytes());
  const size_t room_before = room;
  while (!peer.sends.empty() && room >= (peer.envelope_sent ? 1 : sizeof(Envelope))) {
    Transfer& send = *peer.sends.front();
    const size_t bytes = send.buffer.bytes();
    if (!std::exchange(peer.envelope_sent, true)) {
      const Envelope envelope = {send.tag, bytes, static_cast<uint64_t>(send.buffer.dtype)};
      peer.to.Write(&envelope, sizeof envelope);
      room -= sizeof envelope;
    }
    const size_t piece = std::min({bytes - peer.bytes_sent, room, peer.to.piece_bytes()});
    peer.to.Write(send.buffer.data + peer.bytes_sent, piece);
    peer.to.Publish();
    arena_.header(destination).mail_bell.Ring();
    room -= piece;
    peer.bytes_sent += piece;
    if (peer.bytes_sent < bytes) continue;
    Finish(send, absl::OkStatus());
    peer.sends.pop_front();
    peer.envelope_sent = false;
    peer.bytes_sent = 0;
  }
  return room != room_before;
}

bool Mailroom::Pull(int source) {
  Peer& peer = peers_[source];
  size_t available = peer.from.Available();
  const size_t available_before = available;
  while (!arena_.failed()) {
    if (peer.incoming == nullptr) {
      if (available < sizeof(Envelope)) break;
      Open(source);
      available -= sizeof(Envelope);
      continue;
    }
    Message& message = *peer.incoming;
    if (message.receive == nullptr && !MakeRoomFor(message)) break;
    std::byte* target = message.receive ? message.receive->buffer.data : message.heap.get();
    const size_t piece =
        std::min({message.envelope.bytes - message.arrived, available, peer.from.piece_bytes()});
    peer.from.Read(target + message.arrived, piece);
    available -= piece;
    message.arrived += piece;
    if (message.arrived == message.envelope.bytes) {
      if (message.receive) Finish(*message.receive, absl::OkStatus());
      peer.incoming.reset();
      peer.must_drain = false;
    } else if (piece == 0) {
      break;
    } else {
      peer.from.Publish();
    }
  }
  if (available == available_before) return false;
  peer.from.Publish();
  arena_.header(source).mail_bell.Ring();
  return true;
}

void Mailroom::Open(int source) {
  Peer& peer = peers_[source];
  peer.incoming = std::make_shared<Message>(Message{.source = source});
  Message& message = *peer.incoming;
  peer.from.Read(&message.envelope, sizeof message.envelope);
  const auto found = std::ranges::find_if(receives_, [&](const std::shared_ptr<Transfer>& receive) {
    return receive->tag == message.envelope.tag && Wants(*receive, source);
  });
  if (found == receives_.end()) return early_.push_back(peer.incoming);
  std::shared_ptr<Transfer> receive = std::move(*found);
  receives_.erase(found);
  Match(message, std::move(receive));
}

bool Mailroom::Match(Message& message, std::shared_ptr<Transfer> receive) {
  const Envelope& envelope = message.envelope;
  const Buffer& buffer = receive->buffer;
  const auto dtype = static_cast<DType>(envelope.dtype % kDTypeCount);
  if (envelope.bytes != buffer.bytes() || dtype != buffer.dtype) {
    Finish(*receive,
           arena_.Fail(absl::FailedPreconditionError(absl::StrCat(
               "the ranks disagree on a message with tag ", envelope.tag, ":\n  ",
               arena_.names()[message.source], ": send(", envelope.bytes / SizeOf(dtype), " x ",
               NameOf(dtype), ")\n  ", arena_.names()[arena_.rank()], ": recv(", buffer.count,
               " x ", NameOf(buffer.dtype), ")\nA receive must have its send's size and dtype"))));
    return false;
  }
  receive->peer = message.source;
  message.receive = std::move(receive);
  return true;
}

// Whether an early message should leave the ring. If so, it has its heap.
bool Mailroom::MakeRoomFor(Message& message) {
  if (message.heap != nullptr) return true;
  const size_t bytes = message.envelope.bytes;
  const bool drain = (bytes <= kSmallMessage && heap_bytes_ < kHeapBudget) ||
                     peers_[message.source].must_drain ||
                     std::ranges::any_of(receives_, [&](const std::shared_ptr<Transfer>& receive) {
                       return Wants(*receive, message.source);
                     });
  if (!drain) return false;
  message.heap.reset(new (std::nothrow) std::byte[bytes]);
  if (message.heap == nullptr) {
    arena_
        .Fail(absl::ResourceExhaustedError(
            absl::StrCat(arena_.names()[arena_.rank()], " has no memory for ", bytes,
                         " bytes that were sent before their receive. Post it earlier")))
        .IgnoreError();
    return false;
  }
  heap_bytes_ += bytes + kHeapOverhead;
  return true;
}

bool Mailroom::Jammed(int source, int destination) const {
  const Layout& layout = arena_.layout();
  const auto& ring = arena_.At<RingState>(layout.RingStateAt(source, destination));
  const uint64_t read = ring.read.load();
  return ring.written.load() - read + sizeof(Envelope) > layout.ring_bytes();
}

void Mailroom::Unblock() {
  // Follows full rings from this rank. One that leads back here is a cycle in which every rank may
  // be waiting for its send before it receives.
  std::vector<int> reached;
  for (int peer = 0; peer < arena_.size(); ++peer) {
    if (peers_[peer].sends.empty()) continue;
    reached.push_back(peer);
    if (peer != arena_.rank()) arena_.header(peer).mail_bell.Wake();
  }
  for (size_t i = 0; i < reached.size(); ++i) {
    const int source = reached[i];
    for (int next = 0; next < arena_.size(); ++next) {
      if (!Jammed(source, next)) continue;
      if (next == arena_.rank()) {
        peers_[source].must_drain = true;
      } else if (std::ranges::find(reached, next) == reached.end()) {
        reached.push_back(next);
      }
    }
  }
}

void Mailroom::Watch() {
  std::vector<bool> needed(arena_.size());
  for (const auto& transfer : PendingTransfers()) {
    if (transfer->peer == kAnySource) {
      needed.assign(needed.size(), true);
    } else {
      needed[transfer->peer] = true;
    }
  }
  std::vector<Arena::Presence> presence(arena_.size(), Arena::Presence::kHere);
  for (int peer = 0; peer < arena_.size(); ++peer) {
    if (needed[peer]) presence[peer] = arena_.PresenceOf(peer);
  }
  // The second look: whatever a rank sent before it went is taken in by one pass.
  Progress();
  for (const auto& transfer : PendingTransfers()) {
    const absl::Status status = CheckPeerOf(*transfer, presence);
    if (!status.ok()) return EndAll(arena_.Fail(status));
  }
}

absl::Status Mailroom::CheckPeerOf(const Transfer& transfer,
                                   const std::vector<Arena::Presence>& presence) {
  using enum Arena::Presence;
  const bool any = transfer.peer == kAnySource;
  if (any) {
    // A rank that has left in good order matters only if no other is left to send.
    const auto dead = std::ranges::find(presence, kDead);
    const auto left = std::ranges::find(presence, kLeft);
    if (dead != presence.end())
      return arena_.AbsenceError(static_cast<int>(dead - presence.begin()));
    if (left != presence.end() && transfer.expected() && std::ranges::count(presence, kHere) == 1) {
      return arena_.AbsenceError(static_cast<int>(left - presence.begin()));
    }
  } else if (presence[transfer.peer] != kHere) {
    return arena_.AbsenceError(transfer.peer);
  }
  if (!transfer.overdue()) return absl::OkStatus();
  return arena_.TimeoutError(
      transfer.timeout(), any ? "any rank" : arena_.names()[transfer.peer],
      absl::StrCat(transfer.operation == Operation::kSend ? "receive" : "send",
                   " a message with tag ", transfer.tag));
}

void Mailroom::EndReceives(const absl::Status& status) {
  for (const auto& receive : std::exchange(receives_, {})) Finish(*receive, status);
}

void Mailroom::EndAll(const absl::Status& status) {
  EndReceives(status);
  for (Peer& peer : peers_) {
    for (const auto& send : std::exchange(peer.sends, {})) Finish(*send, status);
    const std::shared_ptr<Message> message = std::move(peer.incoming);
    if (message && message->receive) Finish(*message->receive, status);
  }
}

std::vector<std::shared_ptr<Transfer>> Mailroom::PendingTransfers() const {
  std::vector<std::shared_ptr<Transfer>> transfers(receives_.begin(), receives_.end());
  for (const Peer& peer : peers_) {
    transfers.insert(transfers.end(), peer.sends.begin(), peer.sends.end());
    if (peer.incoming && peer.incoming->receive) transfers.push_back(peer.incoming->receive);
  }
  return transfers;
}

void Mailroom::Finish(Transfer& transfer, const absl::Status& status) {
  --pending_;
  transfer.Finish(status);
}

}  // namespace shoal::shm
