// The part of MessageMatcher that watches over pending transfers, and ends those that can't finish.

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "collectives/group/failure_detector.h"
#include "collectives/messages/message_matcher.h"

namespace shoal {

void MessageMatcher::NoteAwaited(const Transfer& transfer) {
  transfer.needed = true;
  if (transfer.operation != Operation::kSend || transfer.done()) return;
  probe_due_ |= peers_[transfer.peer].awaited.insert(transfer.id).second;
}

void MessageMatcher::NoteStalled(const Transfer& transfer) {
  if (transfer.expected() && !transfer.done()) stalled_.insert(&transfer);
  if (transfer.operation == Operation::kSend && peers_[transfer.peer].last_stalled != transfer.id) {
    SayStalled(transfer.peer, transfer.id);
  }
}

void MessageMatcher::WakeReaders() {
  for (const Peer& peer : peers_) {
    if (!peer.queued.empty() || !peer.replies.empty()) peer.channel->Wake();
  }
}

Deadline MessageMatcher::Check() {
  Progress();  // So that no deadline beats a message that has come.
  Unblock();
  absl::Status status = CheckPeers();
  Deadline next = Deadline::Never();
  for (const Transfer* transfer : stalled_) {
    next = std::min(next, transfer->deadline());
    if (!status.ok() || !transfer->overdue()) continue;
    const bool sends = transfer->operation == Operation::kSend;
    const bool any = transfer->peer == kAnySource;
    std::vector<int> late;
    for (int rank = 0; rank < context_.size(); ++rank) {
      if (any ? rank != context_.rank() : rank == transfer->peer) late.push_back(rank);
    }
    status = TimeoutError(
        context_.names(), late, transfer->timeout(),
        absl::StrCat(sends ? "receive" : "send", " a message with tag ", transfer->tag),
        any ? "any rank" : "");
  }
  if (!status.ok()) context_.Fail(status).IgnoreError();
  probe_due_ = true;
  Progress();
  return next;
}

absl::Status MessageMatcher::CheckPeers() {
  const Topology& topology = context_.topology();
  const int first = std::exchange(first_to_check_, 0);
  int left = 0;
  int asked = 0;
  for (int turn = 0; turn < context_.size() && !ended_; ++turn) {
    const int rank = (first + turn) % context_.size();
    if (peers_[rank].pending == 0 && any_source_ == 0) continue;
    if (topology.IsNeighbour(rank) && !segment_.KnownToBeGone(topology.IndexOf(rank)) &&
        asked++ >= shm::GroupSegment::kRanksPerCheck) {
      if (asked == shm::GroupSegment::kRanksPerCheck + 1) first_to_check_ = rank;
      continue;
    }
    const Presence presence = context_.detector().PresenceOf(rank);
    if (presence == Presence::kHere) continue;
    // What it wrote before it went still counts, and may have made room for a small send.
    while (!segment_.failed() && (Pull(rank) || Push(rank))) {
    }
    Progress();  // A receive from any rank may end by another's message.
    // For kAnySource, a rank that has left in good order matters only if no other is left to send.
    const auto from_any = [](const Transfer* transfer) { return transfer->peer == kAnySource; };
    const bool last = presence == Presence::kLeft && ++left == context_.size() - 1;
    // Nor does it matter to a receive that is only standing by, as for a signal to stop.
    const auto stands_by = [&](const auto& entry) {
      return presence == Presence::kLeft && entry.first.source == rank && !entry.second->needed;
    };
    const size_t pending = peers_[rank].pending;
    if ((pending > 0 && std::cmp_greater(pending, std::ranges::count_if(posted_, stands_by))) ||
        (any_source_ > 0 && presence == Presence::kDead) ||
        (last && std::ranges::any_of(stalled_, from_any))) {
      return context_.CheckPresence(rank);
    }
  }
  return absl::OkStatus();
}

void MessageMatcher::EndUnmatchedReceives(const absl::Status& status) {
  // A send ends a moment before its sender gives notice of it.
  for (int rank = 0; rank < std::ssize(peers_) && !segment_.failed(); ++rank) Pull(rank);
  Progress();
  for (const auto& [key, receive] : std::exchange(posted_, {})) Finish(*receive, status);
}

void MessageMatcher::EndAll(const absl::Status& status) {
  ended_ = true;
  for (Peer& peer : peers_) peer.channel->Stop();
  for (const std::shared_ptr<Transfer>& transfer : PendingTransfers()) Finish(*transfer, status);
  for (Peer& peer : peers_) peer = {.channel = std::move(peer.channel)};
  posted_.clear();
  unexpected_.clear();
  small_unaccepted_.clear();
  chores_ = 0;
}

std::vector<std::shared_ptr<Transfer>> MessageMatcher::PendingTransfers() const {
  std::vector<std::shared_ptr<Transfer>> transfers;
  for (const auto& [key, receive] : posted_) transfers.push_back(receive);
  for (const Peer& peer : peers_) {
    for (const Outgoing& outgoing : peer.queued) transfers.push_back(outgoing.send);
    for (const Outgoing& outgoing : peer.accepted) transfers.push_back(outgoing.send);
    for (const auto& [id, send] : peer.announced) transfers.push_back(send);
    for (const auto& [id, send] : peer.unconfirmed) transfers.push_back(send);
    for (const auto& [id, message] : peer.incoming) {
      if (message.receive != nullptr) transfers.push_back(message.receive);
    }
  }
  return transfers;
}

}  // namespace shoal
