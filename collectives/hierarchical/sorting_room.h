#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_SORTING_ROOM_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_SORTING_ROOM_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/hierarchical/watch.h"
#include "collectives/transfer.h"

namespace shoal::hierarchical {

// What goes before a message's bytes.
struct Envelope {
  int64_t tag;
  uint64_t bytes;
  uint64_t dtype;
};

// Matches messages with receives. A message's bytes go straight to its receive, or to the heap
// while it has none. It never waits, and is for one thread at a time. Errors fail the group.
class SortingRoom {
 public:
  struct Message;

  explicit SortingRoom(Watch& watch) : watch_(watch) {}

  void Post(std::shared_ptr<Transfer> receive);

  // Whether a message can be taken in now, without the heap growing past its budget for nothing.
  bool Admits(int source, const Envelope& envelope) const;

  // A message is opened, given all of its bytes in order, and closed, which ends its receive.
  std::shared_ptr<Message> Open(int source, const Envelope& envelope);
  static void Append(Message& message, Bytes piece);
  void Close(const std::shared_ptr<Message>& message);

  // Ends the receives that no message has matched, or all.
  void EndUnmatched(const absl::Status& status);
  void EndAll(const absl::Status& status);

  const std::list<std::shared_ptr<Transfer>>& unmatched() const { return unmatched_; }
  std::vector<std::shared_ptr<Transfer>> PendingReceives() const;

 private:
  void Match(Message& message, std::shared_ptr<Transfer> receive);

  Watch& watch_;
  std::list<std::shared_ptr<Transfer>> unmatched_;
  std::list<std::shared_ptr<Message>> early_;  // With no receive yet.
  std::list<std::shared_ptr<Message>> open_;
  size_t heap_bytes_ = 0;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_SORTING_ROOM_H_
