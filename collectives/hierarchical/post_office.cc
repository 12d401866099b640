#include "collectives/hierarchical/post_office.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/thread.h"

namespace shoal::hierarchical {
namespace {

using Presence = Watch::Presence;

absl::Status DestroyedError() { return absl::AbortedError("the group was destroyed"); }

Envelope EnvelopeOf(const Transfer& send) {
  return {send.tag, send.buffer.bytes(), static_cast<uint64_t>(send.buffer.dtype)};
}

Bytes DataOf(const Transfer& send) { return {send.buffer.data, send.buffer.bytes()}; }

}  // namespace

PostOffice::PostOffice(Watch& watch, Network* mesh, size_t frame_bytes)
    : watch_(watch),
      mesh_(mesh),
      frame_bytes_(frame_bytes),
      sorting_room_(watch),
      peers_(watch.names().size()) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == watch.rank()) continue;
    peers_[rank].doorbell.Open(*mesh_, rank, Tag::kDoorbell, BytesOf(peers_[rank].rung));
  }
}

void PostOffice::Post(std::shared_ptr<Transfer> transfer) {
  const std::lock_guard lock(mutex_);
  if (const absl::Status failure = watch_.failure(); !failure.ok()) {
    return transfer->Finish(failure);
  }
  const int peer = transfer->peer;
  const bool own = peer == watch_.rank();
  if (transfer->operation == Operation::kReceive) {
    sorting_room_.Post(std::move(transfer));
    if (!own && peer != kAnySource) Staff(peers_[peer].from, "shoal-recv", &PostOffice::Read, peer);
  } else if (own) {
    const auto message = sorting_room_.Open(peer, EnvelopeOf(*transfer));
    SortingRoom::Append(*message, DataOf(*transfer));
    sorting_room_.Close(message);
    transfer->Finish(watch_.failure());
  } else {
    peers_[peer].sends.push_back(std::move(transfer));
    ++pending_sends_;
    Staff(peers_[peer].to, "shoal-send", &PostOffice::Write, peer);
    peers_[peer].changed.notify_one();
  }
  posted_.notify_all();
}

void PostOffice::Staff(Line& line, const char* name, void (PostOffice::*serve)(int), int peer) {
  if (line.thread.joinable()) return;
  absl::StatusOr<std::thread> thread = StartThread(name, [=, this] { (this->*serve)(peer); });
  if (thread.ok()) {
    line.thread = *std::move(thread);
  } else {
    watch_.Fail(Annotate(watch_.names()[watch_.rank()], thread.status())).IgnoreError();
  }
}

absl::Status PostOffice::FinishTransfers(Duration timeout, Deadline deadline) {
  std::vector<std::shared_ptr<Transfer>> pending;
  {
    const std::lock_guard lock(mutex_);
    sorting_room_.EndUnmatched(DestroyedError());
    pending = PendingTransfers();
  }
  for (const auto& transfer : pending) {
    transfer->Expect(timeout);
    SHOAL_RETURN_IF_ERROR(transfer->Await(deadline));
  }
  return absl::OkStatus();
}

void PostOffice::Tend() {
  const std::lock_guard lock(mutex_);
  for (int rank = 0; rank < std::ssize(peers_) && !closed_; ++rank) {
    Peer& peer = peers_[rank];
    if (rank == watch_.rank() || peer.from.thread.joinable()) continue;
    if (peer.doorbell.Look() == Letterbox::State::kFull) {
      Staff(peer.from, "shoal-recv", &PostOffice::Read, rank);
    }
  }
  if (const absl::Status status = CheckTransfers(); !status.ok()) EndAll(watch_.Fail(status));
}

absl::Status PostOffice::CheckTransfers() {
  SHOAL_RETURN_IF_ERROR(watch_.failure());
  // A send that has ended has been opened here, so a rank that is gone has nothing more to match.
  for (const auto& receive : sorting_room_.unmatched()) {
    if (receive->peer != kAnySource) {
      if (watch_.PresenceOf(receive->peer) == Presence::kHere) continue;
      return watch_.AbsenceError(receive->peer);
    }
    // A rank that has left in good order matters only if no other is left to send.
    int left = 0;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      const Presence presence = watch_.PresenceOf(rank);
      if (presence == Presence::kDead) return watch_.AbsenceError(rank);
      if (presence == Presence::kLeft && ++left == std::ssize(peers_) - 1 && receive->expected()) {
        return watch_.AbsenceError(rank);
      }
    }
  }
  for (const auto& transfer : PendingTransfers()) {
    if (!transfer->overdue()) continue;
    return absl::DeadlineExceededError(absl::StrCat(
        "timed out (the timeout is ", FormatDuration(transfer->timeout()), ") waiting for ",
        transfer->peer == kAnySource ? "any rank" : watch_.names()[transfer->peer], " to ",
        transfer->operation == Operation::kSend ? "receive" : "send", " a message with tag ",
        transfer->tag, ". If it is only slow, raise the timeout"));
  }
  return absl::OkStatus();
}

std::vector<std::shared_ptr<Transfer>> PostOffice::PendingTransfers() const {
  std::vector<std::shared_ptr<Transfer>> transfers = sorting_room_.PendingReceives();
  for (const Peer& peer : peers_) {
    transfers.insert(transfers.end(), peer.sends.begin(), peer.sends.end());
  }
  return transfers;
}

void PostOffice::EndAll(const absl::Status& status) {
  sorting_room_.EndAll(status);
  for (Peer& peer : peers_) {
    for (const auto& send : std::exchange(peer.sends, {})) send->Finish(status);
    peer.changed.notify_one();
  }
  pending_sends_ = 0;
  posted_.notify_all();
}

void PostOffice::Close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    const absl::Status failure = watch_.failure();
    EndAll(failure.ok() ? DestroyedError() : failure);
  }
  watch_.Rouse();
  for (Peer& peer : peers_) {
    for (Line* line : {&peer.to, &peer.from}) {
      if (line->thread.joinable()) line->thread.join();
    }
  }
}

// Whether `parcel` has ended well. If not, the group has failed, or the office is closed.
bool PostOffice::Await(Parcel& parcel, int peer) {
  // A farewell comes after all else on this connection, so a second look would do. But a look
  // that is woken at once sees nothing.
  constexpr int kLooks = 5;
  for (int looks_since_gone = 0; !watch_.Nap(parcel);) {
    if (stopped()) return false;
    if (watch_.PresenceOf(peer) != Presence::kHere && ++looks_since_gone > kLooks) break;
  }
  if (parcel.ended() && parcel.status().ok()) return true;
  if (!closed_) watch_.Blame(peer, parcel.status()).IgnoreError();
  return false;
}

void PostOffice::Write(int destination) {
  Peer& peer = peers_[destination];
  peer.ringing = Parcel::Send(*mesh_, destination, Tag::kDoorbell, BytesOf(peer.ring));
  std::unique_lock lock(mutex_);
  while (true) {
    peer.changed.wait(lock, [&] { return stopped() || !peer.sends.empty(); });
    if (stopped()) return;
    const std::shared_ptr<Transfer> send = peer.sends.front();
    lock.unlock();
    if (!WriteMessage(destination, *send)) return;
    lock.lock();
    if (send->done()) return;
    peer.sends.pop_front();
    --pending_sends_;
    send->Finish(absl::OkStatus());
  }
}

bool PostOffice::WriteMessage(int destination, const Transfer& send) {
  Line& line = peers_[destination].to;
  line.receipt = Parcel::Receive(*mesh_, destination, Tag::kReceipt, BytesOf(line.receipt_byte));
  Envelope envelope = EnvelopeOf(send);
  for (size_t i = 0; i == 0 || i * frame_bytes_ < envelope.bytes; ++i) {
    if (!Await(line.parcels[i % 2], destination)) return false;
    const Bytes piece = Piece(DataOf(send), i, frame_bytes_);
    const Bytes frame = line.frames[i % 2].Get(sizeof envelope + piece.size());
    Copy(BytesOf(envelope), frame.data());
    {
      const std::lock_guard lock(mutex_);
      if (send.done()) return false;
      Copy(piece, frame.data() + sizeof envelope);
    }
    line.parcels[i % 2] = Parcel::Send(*mesh_, destination, Tag::kFrame, frame);
  }
  return Await(line.receipt, destination);
}

void PostOffice::Read(int source) {
  Line& line = peers_[source].from;
  for (int i = 0; i < 2; ++i) {
    line.parcels[i] = Parcel::Receive(*mesh_, source, Tag::kFrame,
                                      line.frames[i].Get(sizeof(Envelope) + frame_bytes_));
  }
  for (size_t frame = 0;;) {
    // Between messages, a peer that goes is no failure.
    Parcel& first = line.parcels[frame % 2];
    while (!watch_.Doze(first)) {
      if (stopped()) return;
    }
    if (!first.status().ok() || !ReadMessage(source, frame)) return;
  }
}

bool PostOffice::ReadMessage(int source, size_t& frame) {
  Line& line = peers_[source].from;
  const auto room = [&] { return line.frames[frame % 2].Get(sizeof(Envelope) + frame_bytes_); };
  Envelope envelope;
  std::memcpy(&envelope, room().data(), sizeof envelope);

  std::unique_lock lock(mutex_);
  // A rank with sends of its own takes everything in, or a cycle of senders would never end.
  posted_.wait(lock, [&] {
    return stopped() || pending_sends_ > 0 || sorting_room_.Admits(source, envelope);
  });
  if (stopped()) return false;
  const auto message = sorting_room_.Open(source, envelope);
  for (size_t left = envelope.bytes;;) {
    const Bytes piece = room().subspan(sizeof envelope, left);
    SortingRoom::Append(*message, piece);
    left -= piece.size();
    lock.unlock();
    line.parcels[frame % 2] = Parcel::Receive(*mesh_, source, Tag::kFrame, room());
    ++frame;
    if (left == 0) break;
    if (!Await(line.parcels[frame % 2], source)) return false;
    lock.lock();
  }
  // The receipt first: once its receive has ended, this rank may exit.
  line.receipt = Parcel::Send(*mesh_, source, Tag::kReceipt, BytesOf(line.receipt_byte));
  if (!Await(line.receipt, source)) return false;
  lock.lock();
  sorting_room_.Close(message);
  return true;
}

}  // namespace shoal::hierarchical
