// Sends and receives, as a state machine that never waits. The protocols are MPI's.
//
// An eager message goes at once: to its receive if that is posted, and otherwise to the heap, as an
// unexpected message. A large one is announced, and its data moves once the receiver accepts it,
// straight into the receive's buffer: a rendezvous. So a receiver always takes in all that it is
// sent, and nothing large waits in front of something small.
//
// Small unexpected messages have a budget. Past it, senders are told to announce those too. A large
// one goes to the heap only to end a wait: its sender's, if it is of a modest size or the sender is
// exiting; that of a receive from the same sender; or a cycle's (see send_cycles.cc). Only the last
// can exceed the budget, in which large messages count the small ones too.

#ifndef SHOAL_COLLECTIVES_MESSAGES_MESSAGE_MATCHER_H_
#define SHOAL_COLLECTIVES_MESSAGES_MESSAGE_MATCHER_H_

#include <compare>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "absl/status/status.h"
#include "collectives/group/group_context.h"
#include "collectives/group/group_segment.h"
#include "collectives/messages/active_peers.h"
#include "collectives/messages/channel.h"
#include "collectives/transfer.h"

namespace shoal {

// For one thread at a time. Errors fail the group.
class MessageMatcher {
 public:
  static constexpr size_t kBudgetBytes = size_t{64} << 20;

  // A channel for each rank. This rank must stay in the group for as long as this lives.
  MessageMatcher(GroupContext& context, std::vector<std::unique_ptr<Channel>> channels);

  // Starts a valid send or receive, and moves what it can of it.
  void Post(std::shared_ptr<Transfer> transfer);

  // Makes a whole send if one frame is enough and can go now, which spares it a Transfer.
  bool TrySend(const Buffer& buffer, int destination, int64_t tag);

  // Moves what can be moved now, at least all that peers had given notice of at the start, unless
  // that ends the last pending transfer. True if anything moved. After a failure, ends all
  // transfers instead.
  bool Progress();

  // Says that somebody waits for a pending transfer. NoteStalled also enforces its timeout, if that
  // has started, and is for when the wait has been found to be long.
  void NoteAwaited(const Transfer& transfer);
  void NoteStalled(const Transfer& transfer);

  // Says that this rank can't stay until its sends are received. Their receivers are then asked to
  // take as much of them as their budgets allow.
  void NoteLeavingSoon() { leaving_soon_ = true; }

  // Wakes the peers that must read before this rank can write, as they may have nothing pending.
  void WakeReaders();

  // Fails the group if a transfer is overdue, or needs a rank that is gone. Returns when
  // the next will be overdue.
  Deadline Check();

  // Ends the receives that no message in any channel matches, or all transfers for good.
  void EndUnmatchedReceives(const absl::Status& status);
  void EndAll(const absl::Status& status);

  // Whether a peer may be held up until this rank next moves a pending `transfer`.
  bool NeedsAnswer(const Transfer& transfer) const;

  // Whether there is anything that a peer's next frame could move on.
  bool busy() const { return pending_ + chores_ > 0; }
  std::vector<std::shared_ptr<Transfer>> PendingTransfers() const;

 private:
  // Orders receives and messages by tag, then by source, and then by age.
  struct Key {
    int64_t tag;
    int source;
    uint64_t order;

    auto operator<=>(const Key&) const = default;
  };

  // A send whose data is going into frames.
  struct Outgoing {
    std::shared_ptr<Transfer> send;
    size_t sent = 0;
  };

  // A message whose envelope has come, until it has been received.
  struct Incoming {
    int source;
    Frame envelope;
    uint64_t order;
    bool accepted;  // Its data is on its way, or here.
    bool complete = false;
    size_t arrived = 0;
    std::shared_ptr<Transfer> receive;  // Null while it is unexpected.
    std::unique_ptr<std::byte[]> heap;  // NOLINT(modernize-avoid-c-arrays): left uninitialised.

    std::byte* target() const { return heap != nullptr ? heap.get() : receive->buffer.data; }
  };

  // The last probe from one origin, and the message that it came by.
  struct Visit {
    uint64_t round = 0;
    int source = 0;
    uint64_t id = 0;
  };

  struct Peer {
    std::unique_ptr<Channel> channel;
    bool throttles_us = false;
    bool throttled = false;
    uint64_t last_stalled = 0;  // The id of the last kStalled.
    size_t pending = 0;         // Transfers to and from it.

    // What is to be written, most urgent first.
    std::list<Frame> replies;
    std::list<Outgoing> queued;
    std::list<Outgoing> accepted;

    // By id.
    std::map<uint64_t, std::shared_ptr<Transfer>> announced;
    std::map<uint64_t, std::shared_ptr<Transfer>> unconfirmed;
    std::set<uint64_t> awaited;  // Of `queued` and `announced`.
    std::map<uint64_t, Incoming> incoming;

    Visit visit;
  };

  // Sending.
  bool Push(int destination);
  bool Prepare(Peer& peer, size_t bytes);
  bool WriteSend(Peer& peer, Outgoing& outgoing, bool accepted, size_t& allowance);
  void Reply(int destination, const Frame& frame);
  void OnAccept(Peer& peer, uint64_t id);

  // Receiving.
  bool Pull(int source);
  void OnEnvelope(int source, const Frame& envelope);
  void OnData(Incoming& message, const Frame& frame);
  void PostReceive(std::shared_ptr<Transfer> receive);
  Transfer* TakePostedReceive(int source, int64_t tag);  // It is then in `last_matched_`.
  bool Bind(Transfer& receive, int source, const Frame& envelope);
  bool MakeRoom(Incoming& message);
  void Accept(Incoming& message);
  void AcceptSmallMessages();
  void Confirm(int source, const Frame& envelope);
  void Deliver(Incoming& message);
  size_t& HeapBytesFor(const Incoming& message);
  bool IsSmall(const Incoming& message) const;
  bool Fits(const Incoming& message) const;

  // Waits that a message in the heap would end.
  size_t StalledLimit(const Peer& peer) const;
  void SayStalled(int destination, uint64_t id);
  void OnStalled(Peer& peer, const Frame& request);
  void Unblock();

  // Cycles of senders.
  void Probe();
  void Forward(int origin, uint64_t round);
  void OnProbe(int source, const Frame& probe);
  void BreakCycle(int origin, uint64_t round);

  absl::Status CheckPeers();
  void Finish(Transfer& transfer, const absl::Status& status);

  GroupContext& context_;
  const shm::GroupSegment& segment_;
  std::vector<Peer> peers_;
  ActivePeers active_;
  uint64_t last_id_ = 0;  // Also gives receives and messages their order.

  std::map<Key, std::shared_ptr<Transfer>> posted_;
  decltype(posted_)::node_type
      last_matched_;                     // Freed by the next receive, which has time to spare.
  std::map<Key, Incoming*> unexpected_;  // Each under its source, and under kAnySource.
  std::map<uint64_t, Incoming*> small_unaccepted_;  // By order.
  std::set<const Transfer*> stalled_;

  size_t small_bytes_ = 0;  // In the heap, like `large_bytes_`.
  size_t large_bytes_ = 0;
  size_t pending_ = 0;  // Transfers.
  size_t any_source_ = 0;
  size_t chores_ = 0;  // Replies that have no room, and messages on their way to the heap.
  size_t unaccepted_ = 0;
  int first_to_check_ = 0;  // The first peer that CheckPeers last left out.
  bool probe_due_ = false;
  bool leaving_soon_ = false;
  bool ended_ = false;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_MESSAGES_MESSAGE_MATCHER_H_
