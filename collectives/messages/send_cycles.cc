// The part of MessageMatcher that takes large messages into the heap, to end a wait.
//
// Ranks that each send a large message to the next before they receive would wait for ever. So a
// rank that waits for a send, and has not accepted some message itself, sends a probe. It follows
// announced messages from rank to rank (the edge chasing of Chandy, Misra and Haas). If it comes
// back, kCycle retraces its path, and each rank takes the message that the probe came by into its
// heap. They exceed their budgets for that by one message, and by more only if every one of those
// messages is being waited for, and not just polled.
//
// A probe's round is odd for as long as that is so. A rank passes on only a greater round than the
// last from that origin, so the way back never runs in a circle of its own.

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "collectives/messages/message_matcher.h"

namespace shoal {

void MessageMatcher::Probe() { Forward(context_.rank(), 2 * ++last_id_ + 1); }

void MessageMatcher::Forward(int origin, uint64_t round) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const Peer& peer = peers_[rank];
    if (peer.announced.empty() || !peer.replies.empty()) continue;  // Check will probe again.
    // The send that is most waited for, or else the oldest.
    std::optional<uint64_t> id;
    bool blocks = false;
    for (auto next = peer.awaited.begin(); next != peer.awaited.end() && !blocks; ++next) {
      const auto send = peer.announced.find(*next);
      if (send == peer.announced.end()) continue;
      blocks = send->second->expected();
      if (blocks || !id) id = *next;
    }
    if (!id && origin == context_.rank()) continue;
    Reply(rank, {origin, blocks ? round : round & ~uint64_t{1},
                 id.value_or(peer.announced.begin()->first), Frame::Type::kProbe});
  }
}

void MessageMatcher::OnProbe(int source, const Frame& probe) {
  const auto origin = static_cast<int>(probe.tag);
  const auto message = peers_[source].incoming.find(probe.id);
  Visit& visit = peers_.at(origin).visit;
  if (message == peers_[source].incoming.end() || message->second.accepted ||
      probe.bytes <= visit.round) {
    return;
  }
  visit = {probe.bytes, source, probe.id};
  origin == context_.rank() ? BreakCycle(origin, probe.bytes) : Forward(origin, probe.bytes);
}

void MessageMatcher::BreakCycle(int origin, uint64_t round) {
  Visit& visit = peers_.at(origin).visit;
  if (visit.id == 0) return;
  Peer& peer = peers_[visit.source];
  const auto found = peer.incoming.find(std::exchange(visit.id, 0));
  // Before the sender is accepted, after which it may stop reading.
  if (visit.source != origin)
    Reply(visit.source, {.tag = origin, .bytes = round, .type = Frame::Type::kCycle});
  if (found == peer.incoming.end() || found->second.accepted) return;
  Incoming& message = found->second;
  const bool first_large = !IsSmall(message) && large_bytes_ == 0;
  if (round % 2 == 1 || first_large || Fits(message)) Accept(message);
}

// Programs lean on a send of a modest size ending without its receive, as it does in a ring or in a
// socket's buffer. This is how much of those a receiver takes in.
size_t MessageMatcher::StalledLimit(const Peer& peer) const {
  return peer.channel->remote || leaving_soon_ ? kBudgetBytes : segment_.layout().ring_bytes();
}

void MessageMatcher::SayStalled(int destination, uint64_t id) {
  Peer& peer = peers_[destination];
  const auto send = peer.announced.find(id);
  if (send == peer.announced.end() || !peer.replies.empty() ||
      send->second->buffer.bytes() > std::max(StalledLimit(peer), kEagerBytes)) {
    return;
  }
  peer.last_stalled = id;
  Reply(destination, {.bytes = StalledLimit(peer), .id = id, .type = Frame::Type::kStalled});
  peer.channel->Wake();
}

void MessageMatcher::OnStalled(Peer& peer, const Frame& request) {
  const auto found = peer.incoming.find(request.id);
  if (found == peer.incoming.end()) return;
  Incoming& message = found->second;
  if (!message.accepted && Fits(message) &&
      large_bytes_ + message.envelope.bytes <= request.bytes) {
    Accept(message);
  }
}

void MessageMatcher::Unblock() {
  std::vector<bool> wanted(peers_.size());
  for (const Transfer* transfer : stalled_) {
    if (transfer->operation != Operation::kReceive) continue;
    if (transfer->peer != kAnySource) {
      wanted[transfer->peer] = true;
    } else {
      wanted.assign(wanted.size(), true);
    }
  }
  for (int rank = 0; rank < std::ssize(peers_) && !segment_.failed(); ++rank) {
    Peer& peer = peers_[rank];
    if (!peer.awaited.empty()) SayStalled(rank, *peer.awaited.begin());
    if (peer.throttles_us && !peer.announced.empty()) peer.channel->Wake();
    if (!wanted[rank] || unaccepted_ == 0) continue;
    // The sender may be waiting for one of these before it sends what is wanted.
    for (auto& [id, message] : peer.incoming) {
      if (!message.accepted && Fits(message)) Accept(message);
    }
  }
}

}  // namespace shoal
