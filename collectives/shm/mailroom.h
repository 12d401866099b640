// Sends and receives over the rings, as a state machine that never waits.
//
// A message is an envelope and then its bytes, streamed through the ring of its pair. Its bytes go
// straight to a matching receive if one is posted. Otherwise it is "early", and stays in the ring,
// which holds back a sender that runs ahead. It moves to the heap only to let something pass: a
// later message that a posted receive may want, more small messages, or a cycle of senders.

#ifndef SHOAL_COLLECTIVES_SHM_MAILROOM_H_
#define SHOAL_COLLECTIVES_SHM_MAILROOM_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "collectives/shm/arena.h"
#include "collectives/shm/ring.h"
#include "collectives/transfer.h"

namespace shoal::shm {

// For one thread at a time.
class Mailroom {
 public:
  explicit Mailroom(Arena& arena);

  void Post(std::shared_ptr<Transfer> transfer);

  // Moves what can be moved now, at most a ring's worth for each peer. True if anything moved.
  // Once the group has failed, ends all pending transfers instead.
  bool Progress();

  // For when sends are stuck: rouses their receivers, and breaks a cycle of full rings.
  void Unblock();

  // Fails the group if a pending transfer is overdue, or needs a rank that is gone.
  void Watch();

  // Ends the receives that no message has matched.
  void EndReceives(const absl::Status& status);
  void EndAll(const absl::Status& status);

  bool pending() const { return pending_ > 0; }
  std::vector<std::shared_ptr<Transfer>> PendingTransfers() const;

 private:
  struct Envelope {
    int64_t tag;
    uint64_t bytes;
    uint64_t dtype;
  };

  // A message whose envelope has been read.
  struct Message {
    int source;
    Envelope envelope;
    size_t arrived = 0;
    std::shared_ptr<Transfer> receive;  // Null while it is early.
    std::unique_ptr<std::byte[]> heap;  // NOLINT(modernize-avoid-c-arrays): left uninitialised.
  };

  struct Peer {
    RingWriter to;
    RingReader from;
    std::list<std::shared_ptr<Transfer>> sends;
    bool ring_reserved = false;
    bool envelope_sent = false;  // Of the first of `sends`, like `bytes_sent`.
    size_t bytes_sent = 0;
    std::shared_ptr<Message> incoming;
    bool must_drain = false;  // To break a cycle.
  };

  bool Push(int destination);
  bool Pull(int source);
  void Open(int source);
  bool Match(Message& message, std::shared_ptr<Transfer> receive);
  bool MakeRoomFor(Message& message);
  bool Jammed(int source, int destination) const;
  absl::Status CheckPeerOf(const Transfer& transfer, const std::vector<Arena::Presence>& presence);
  void Finish(Transfer& transfer, const absl::Status& status);

  Arena& arena_;
  std::deque<Peer> peers_;
  std::list<std::shared_ptr<Transfer>> receives_;  // Posted, and not yet matched.
  std::list<std::shared_ptr<Message>> early_;
  size_t heap_bytes_ = 0;
  size_t pending_ = 0;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_MAILROOM_H_
