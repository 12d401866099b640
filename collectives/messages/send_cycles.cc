// The part of MessageMatcher that breaks cycles of senders.
//
// Ranks that each send a large message to the next before they receive would wait for ever. So a
// rank that waits for a send, and has not accepted some message itself, sends a probe. It follows
// announced messages from rank to rank (the edge chasing of Chandy, Misra and Haas). If it comes
// back, kCycle retraces its path, and each rank takes the message that the probe came by into its
// heap. They exceed their budgets for that only if every one of those messages is being waited for.
//
// A probe's round is odd for as long as that is so. A rank passes on only a greater round than the
// last from that origin, so the way back never runs in a circle of its own.

#include <algorithm>
#include <utility>

#include "collectives/messages/message_matcher.h"

namespace shoal {

void MessageMatcher::Probe() { Forward(context_.rank(), 2 * ++last_id_ + 1); }

void MessageMatcher::Forward(int origin, uint64_t round) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const Peer& peer = peers_[rank];
    if (peer.announced.empty() || !peer.replies.empty()) continue;  // Check will probe again.
    const auto awaited = std::ranges::find_if(
        peer.awaited, [&](uint64_t id) { return peer.announced.contains(id); });
    if (awaited != peer.awaited.end()) {
      Reply(rank, {origin, round, *awaited, Frame::Type::kProbe});
    } else if (origin != context_.rank()) {
      Reply(rank,
            {origin, round & ~uint64_t{1}, peer.announced.begin()->first, Frame::Type::kProbe});
    }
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
  if (round % 2 == 1 || Fits(found->second)) Accept(found->second);
}

}  // namespace shoal
