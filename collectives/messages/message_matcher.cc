#include "collectives/messages/message_matcher.h"

#include <algorithm>
#include <new>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/status.h"
#include "collectives/group/failure_detector.h"

namespace shoal {
namespace {

using enum Frame::Type;

// What an unexpected message takes beside its data.
constexpr size_t kHeapOverhead = 256;

// What one pass may move for one peer, each way. More than a ring holds.
constexpr size_t kPassBytes = size_t{1} << 20;

Bytes DataOf(const Transfer& transfer) { return {transfer.buffer.data, transfer.buffer.bytes()}; }

template <typename Map>
auto FindOldest(Map& map, int64_t tag, int source) {
  const auto found = map.lower_bound({tag, source, 0});
  const bool matches =
      found != map.end() && found->first.tag == tag && found->first.source == source;
  return matches ? found : map.end();
}

bool Suits(const Frame& envelope, const Transfer& receive) {
  const Buffer& buffer = receive.buffer;
  const bool same_dtype = envelope.dtype == buffer.dtype;
  if (!receive.allow_shorter) return same_dtype && envelope.bytes == buffer.bytes();
  const auto raw = [](DType dtype) {
    return dtype == DType::kBytes || dtype == DType::kUint8 || dtype == DType::kInt8;
  };
  return envelope.bytes <= buffer.bytes() &&
         (same_dtype || envelope.bytes == 0 || raw(envelope.dtype) || raw(buffer.dtype));
}

void Spend(size_t& allowance, size_t length) {
  allowance -= std::min(allowance, length + sizeof(Frame));
}

}  // namespace

MessageMatcher::MessageMatcher(GroupContext& context,
                               std::vector<std::unique_ptr<Channel>> channels)
    : context_(context),
      segment_(context.detector().segment()),
      peers_(channels.size()),
      active_(context.topology(), segment_) {
  for (size_t rank = 0; rank < channels.size(); ++rank) {
    peers_[rank].channel = std::move(channels[rank]);
  }
}

void MessageMatcher::Post(std::shared_ptr<Transfer> transfer) {
  if (segment_.failed()) return transfer->Finish(context_.failure());
  const int rank = transfer->peer;
  ++pending_;
  ++(rank == kAnySource ? any_source_ : peers_[rank].pending);
  transfer->id = ++last_id_;
  transfer->entry = context_.record().BeginMessage(
      SignatureOfMessage(transfer->operation, transfer->buffer, rank, transfer->tag));
  if (transfer->operation == Operation::kSend) {
    peers_[rank].queued.push_back({std::move(transfer)});
    Push(rank);
  } else {
    PostReceive(std::move(transfer));
  }
  if (rank == kAnySource || segment_.failed()) {
    Progress();
  } else if (Pull(rank)) {
    Push(rank);
  }
}

bool MessageMatcher::TrySend(const Buffer& buffer, int destination, int64_t tag) {
  Peer& peer = peers_[destination];
  const Frame frame = {tag, buffer.bytes(), ++last_id_, kEager, buffer.dtype};
  if (peer.throttles_us || !peer.queued.empty() || segment_.failed() ||
      !peer.channel->WriteWhole(frame, {buffer.data, frame.bytes})) {
    return false;
  }
  peer.channel->Notify();
  context_.record().AddSentMessage(SignatureOfMessage(Operation::kSend, buffer, destination, tag));
  if (Pull(destination)) Push(destination);  // It may have said kThrottle.
  return true;
}

bool MessageMatcher::Progress() {
  const bool moved = active_.ForEach([this](int rank) {
    if (segment_.failed()) return false;
    const bool pulled = Pull(rank);
    return Push(rank) || pulled;
  });
  if (segment_.failed()) [[unlikely]] {
    if (!ended_) EndAll(context_.failure());
  } else if (std::exchange(probe_due_, false) && unaccepted_ > 0) {
    Probe();
  }
  return moved;
}

void MessageMatcher::Finish(Transfer& transfer, const absl::Status& status) {
  --pending_;
  if (transfer.peer == kAnySource) {
    --any_source_;
  } else {
    --peers_[transfer.peer].pending;
    if (!peers_[transfer.peer].awaited.empty()) peers_[transfer.peer].awaited.erase(transfer.id);
  }
  if (!stalled_.empty()) stalled_.erase(&transfer);
  context_.record().EndMessage(transfer.entry, transfer.peer, status.ok());
  transfer.Finish(status);
}

bool MessageMatcher::Push(int destination) {
  Peer& peer = peers_[destination];
  if (peer.replies.empty() && peer.queued.empty() && peer.accepted.empty()) return false;
  if (!Prepare(peer, 0)) return false;
  size_t allowance = kPassBytes;
  for (; !peer.replies.empty() && peer.channel->Write(peer.replies.front(), {}); --chores_) {
    peer.replies.pop_front();
    Spend(allowance, 0);
  }
  for (std::list<Outgoing>* sends : {&peer.queued, &peer.accepted}) {
    while (!sends->empty() && WriteSend(peer, sends->front(), sends == &peer.accepted, allowance)) {
      sends->pop_front();
    }
  }
  if (allowance == kPassBytes) return false;
  peer.channel->Notify();
  return true;
}

bool MessageMatcher::Prepare(Peer& peer, size_t bytes) {
  const absl::Status status = peer.channel->Prepare(bytes);
  if (!status.ok()) context_.FailHere(status).IgnoreError();
  return status.ok();
}

// True once all of it is written that can be before the receiver answers.
bool MessageMatcher::WriteSend(Peer& peer, Outgoing& outgoing, bool accepted, size_t& allowance) {
  Transfer& send = *outgoing.send;
  Channel& channel = *peer.channel;
  const Bytes data = DataOf(send);
  Frame frame = {send.tag, data.size(), send.id, kAnnounce, send.buffer.dtype};
  if (!accepted && outgoing.sent == 0 && (data.size() > channel.eager_bytes || peer.throttles_us)) {
    if (!channel.Write(frame, {})) return false;
    Spend(allowance, 0);
    if (channel.IsSmall(data.size())) channel.Wake();  // It may have room without a receive.
    peer.announced.emplace(send.id, std::move(outgoing.send));
    probe_due_ |= !peer.awaited.empty();
    return true;
  }
  if (!Prepare(peer, data.size())) return false;
  do {
    frame.type = accepted || outgoing.sent > 0 ? kData : kEager;
    const std::optional<size_t> length =
        allowance > 0 ? channel.Write(frame, data.subspan(outgoing.sent)) : std::nullopt;
    if (!length) return false;
    outgoing.sent += *length;
    Spend(allowance, *length);
  } while (outgoing.sent < data.size());
  if (channel.remote) {
    peer.unconfirmed.emplace(send.id, std::move(outgoing.send));
  } else {
    Finish(send, absl::OkStatus());
  }
  return true;
}

void MessageMatcher::Reply(int destination, const Frame& frame) {
  Peer& peer = peers_[destination];
  if (peer.replies.empty() && Prepare(peer, 0) && peer.channel->Write(frame, {})) {
    return peer.channel->Notify();
  }
  peer.replies.push_back(frame);
  ++chores_;
}

void MessageMatcher::OnAccept(Peer& peer, uint64_t id) {
  auto send = peer.announced.extract(id);
  if (send.empty()) return;
  peer.awaited.erase(id);
  probe_due_ |= !peer.awaited.empty();
  if (peer.channel->remote) {
    peer.channel->SendBulk(id, DataOf(*send.mapped()));
    peer.unconfirmed.insert(std::move(send));
  } else {
    peer.accepted.push_back({std::move(send.mapped())});
  }
}

bool MessageMatcher::Pull(int source) {
  Peer& peer = peers_[source];
  Channel& channel = *peer.channel;
  const Frame* next = channel.Peek();
  if (next == nullptr) return false;
  // What is left in a ring can go straight to a later receive. A remote sender waits for an answer.
  const bool was_busy = busy();
  size_t allowance = kPassBytes;
  const auto goes_on = [&] { return channel.remote || (allowance > 0 && (busy() || !was_busy)); };
  for (; next != nullptr && !segment_.failed(); next = goes_on() ? channel.Peek() : nullptr) {
    const Frame frame = *next;
    Spend(allowance, frame.length);
    if (frame.type != kEager && frame.type != kData) channel.Consume(nullptr);
    switch (frame.type) {
      case kEager:
      case kAnnounce:
        OnEnvelope(source, frame);
        break;
      case kData:
      case kArrived:
        OnData(peer.incoming.at(frame.id), frame);
        break;
      case kStalled:
        OnStalled(peer, frame);
        break;
      case kAccept:
        OnAccept(peer, frame.id);
        break;
      case kDelivered:
        if (auto send = peer.unconfirmed.extract(frame.id)) Finish(*send.mapped(), {});
        break;
      case kThrottle:
      case kResume:
        peer.throttles_us = frame.type == kThrottle;
        break;
      case kProbe:
        OnProbe(source, frame);
        break;
      case kCycle:
        BreakCycle(static_cast<int>(frame.tag), frame.bytes);
        break;
    }
  }
  channel.Notify();
  return true;
}

void MessageMatcher::OnEnvelope(int source, const Frame& envelope) {
  Peer& peer = peers_[source];
  const bool eager = envelope.type == kEager;
  Transfer* const receive = TakePostedReceive(source, envelope.tag);
  if (receive != nullptr && !Bind(*receive, source, envelope)) return;
  if (receive != nullptr && eager && envelope.length == envelope.bytes) {  // The usual small one.
    peer.channel->Consume(receive->buffer.data);
    Confirm(source, envelope);
    return Finish(*receive, absl::OkStatus());
  }

  Incoming& message = peer.incoming[envelope.id];
  message = {.source = source,
             .envelope = envelope,
             .order = ++last_id_,
             .accepted = eager,
             .receive = receive != nullptr ? last_matched_.mapped() : nullptr};
  if (!eager) ++unaccepted_;
  if (message.receive == nullptr) {
    for (const int key : {source, kAnySource}) {
      unexpected_.emplace(Key{envelope.tag, key, message.order}, &message);
    }
    if (eager && !MakeRoom(message)) return;
  }
  if (eager) {
    OnData(message, envelope);
  } else if (message.receive != nullptr) {
    Accept(message);
  } else {
    probe_due_ = true;
    if (IsSmall(message)) small_unaccepted_.emplace(message.order, &message);
    AcceptSmallMessages();
  }
  if (peer.throttled ? small_bytes_ <= kBudgetBytes / 2 : small_bytes_ > kBudgetBytes) {
    peer.throttled = !peer.throttled;
    Reply(source, {.type = peer.throttled ? kThrottle : kResume});
  }
}

void MessageMatcher::OnData(Incoming& message, const Frame& frame) {
  if (frame.type != kArrived) {
    peers_[message.source].channel->Consume(message.target() + message.arrived);
    message.arrived += frame.length;
    if (message.arrived < message.envelope.bytes) return;
  }
  message.complete = true;
  if (message.heap != nullptr) --chores_;
  Confirm(message.source, message.envelope);
  if (message.receive != nullptr) Deliver(message);
}

// Before the receive ends, after which this rank may exit.
void MessageMatcher::Confirm(int source, const Frame& envelope) {
  if (!peers_[source].channel->remote) return;
  Reply(source, {.bytes = envelope.bytes, .id = envelope.id, .type = kDelivered});
}

void MessageMatcher::Deliver(Incoming& message) {
  const bool buffered = message.heap != nullptr;
  if (buffered) {
    std::copy_n(message.heap.get(), message.envelope.bytes, message.receive->buffer.data);
    HeapBytesFor(message) -= message.envelope.bytes + kHeapOverhead;
  }
  Finish(*message.receive, absl::OkStatus());
  peers_[message.source].incoming.erase(uint64_t{message.envelope.id});
  if (buffered) AcceptSmallMessages();
}

void MessageMatcher::PostReceive(std::shared_ptr<Transfer> receive) {
  const auto found = FindOldest(unexpected_, receive->tag, receive->peer);
  if (found == unexpected_.end()) {
    last_matched_ = {};
    const Key key = {receive->tag, receive->peer, receive->id};
    posted_.emplace(key, std::move(receive));
    return;
  }
  Incoming& message = *found->second;
  if (!Bind(*receive, message.source, message.envelope)) return;
  for (const int key : {message.source, kAnySource}) {
    unexpected_.erase({receive->tag, key, message.order});
  }
  message.receive = std::move(receive);
  if (message.complete) {
    Deliver(message);
  } else if (!message.accepted) {
    Accept(message);
  }
}

Transfer* MessageMatcher::TakePostedReceive(int source, int64_t tag) {
  auto found = FindOldest(posted_, tag, source);
  if (any_source_ > 0) {
    const auto any = FindOldest(posted_, tag, kAnySource);
    if (any != posted_.end() && (found == posted_.end() || any->first.order < found->first.order)) {
      found = any;
    }
  }
  if (found == posted_.end()) return nullptr;
  last_matched_ = posted_.extract(found);
  return last_matched_.mapped().get();
}

// False if the two disagree, which has ended `receive`.
bool MessageMatcher::Bind(Transfer& receive, int source, const Frame& envelope) {
  const Buffer& buffer = receive.buffer;
  if (Suits(envelope, receive)) {
    if (receive.peer != kAnySource) return true;
    receive.peer = source;
    --any_source_;
    ++peers_[source].pending;
    return true;
  }
  const Failure failure = Disagreement(
      context_.names(), absl::StrCat("a message with tag ", envelope.tag),
      {{source, absl::StrCat("send(", envelope.bytes / SizeOf(envelope.dtype), " x ",
                             NameOf(envelope.dtype), ")")},
       {context_.rank(), absl::StrCat("recv(", buffer.count, " x ", NameOf(buffer.dtype), ")")}},
      receive.allow_shorter
          ? "A receive must have room for its message, and its dtype or that of bytes"
          : "A receive must have its send's size and dtype");
  Finish(receive, context_.Fail(failure.ToStatus()));
  return false;
}

bool MessageMatcher::IsSmall(const Incoming& message) const {
  return peers_[message.source].channel->IsSmall(message.envelope.bytes);
}

bool MessageMatcher::NeedsAnswer(const Transfer& transfer) const {
  if (transfer.operation == Operation::kSend) return true;
  const size_t bytes = transfer.buffer.bytes();
  return transfer.peer == kAnySource ? bytes > kEagerBytes
                                     : !peers_[transfer.peer].channel->IsSmall(bytes);
}

bool MessageMatcher::Fits(const Incoming& message) const {
  const size_t bytes = message.envelope.bytes;
  return small_bytes_ + (IsSmall(message) ? 0 : large_bytes_) + bytes <= kBudgetBytes;
}

size_t& MessageMatcher::HeapBytesFor(const Incoming& message) {
  return IsSmall(message) ? small_bytes_ : large_bytes_;
}

bool MessageMatcher::MakeRoom(Incoming& message) {
  const size_t bytes = message.envelope.bytes;
  message.heap.reset(new (std::nothrow) std::byte[bytes]);
  if (message.heap == nullptr) {
    context_
        .Fail(absl::ResourceExhaustedError(
            absl::StrCat(context_.names()[context_.rank()], " has no memory for ", bytes,
                         " bytes that were sent before their receive. Post it earlier")))
        .IgnoreError();
    return false;
  }
  HeapBytesFor(message) += bytes + kHeapOverhead;
  ++chores_;
  return true;
}

void MessageMatcher::Accept(Incoming& message) {
  small_unaccepted_.erase(message.order);
  if (message.receive == nullptr && !MakeRoom(message)) return;
  message.accepted = true;
  --unaccepted_;
  Channel& channel = *peers_[message.source].channel;
  const Frame& envelope = message.envelope;
  if (channel.remote) channel.ReceiveBulk(envelope.id, {message.target(), envelope.bytes});
  Reply(message.source, {.id = envelope.id, .type = kAccept});
}

void MessageMatcher::AcceptSmallMessages() {
  while (!small_unaccepted_.empty() && Fits(*small_unaccepted_.begin()->second)) {
    Accept(*small_unaccepted_.begin()->second);
  }
}

}  // namespace shoal
