#ifndef SHOAL_COLLECTIVES_TRANSFER_H_
#define SHOAL_COLLECTIVES_TRANSFER_H_

#include <atomic>
#include <cstdint>

#include "base/completion.h"
#include "base/deadline.h"
#include "collectives/buffer.h"
#include "collectives/operation.h"

namespace shoal {

// As a receive's source: whichever rank sends first.
inline constexpr int kAnySource = -1;

// The tag of a monitored barrier's messages. It is outside the range of users' tags.
inline constexpr int64_t kArrivalTag = int64_t{1} << 32;

namespace record {
struct Entry;
}  // namespace record

// One send or receive. Messages match by source and tag, in order within a pair and tag, and must
// agree on dtype and count. A send is done when its buffer may be reused, which for a small
// message is before it is received. Once done, whatever the outcome, the buffer is not touched.
class Transfer : public Completion {
 public:
  Transfer(Operation operation, Buffer buffer, int peer, int64_t tag, bool allow_shorter = false)
      : operation(operation), buffer(buffer), tag(tag), allow_shorter(allow_shorter), peer(peer) {}

  // Starts the timeout, unless it runs already. A receive may be posted hours before its message
  // is sent, so it is late only once somebody waits for it.
  void Expect(Duration timeout) {
    if (expected()) return;
    Deadline unset = Deadline::Never();
    timeout_.store(timeout, std::memory_order_relaxed);
    deadline_.compare_exchange_strong(unset, Deadline::After(timeout));
  }

  bool expected() const { return deadline_.load() != Deadline::Never(); }
  bool overdue() const { return deadline().Expired(); }
  Deadline deadline() const { return deadline_.load(); }
  Duration timeout() const { return timeout_.load(); }

  const Operation operation;  // kSend or kReceive.
  const Buffer buffer;
  const int64_t tag;
  const bool allow_shorter;  // See ReceiveOptions.

  // The matcher sets the id, and replaces kAnySource with the sender before this is done.
  int peer;
  uint64_t id = 0;
  mutable bool needed = false;     // Somebody has waited for it, or asked whether it is done.
  record::Entry* entry = nullptr;  // In the call record, if it has one. Valid until it is done.

 private:
  std::atomic<Duration> timeout_{kForever};
  std::atomic<Deadline> deadline_{Deadline::Never()};
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_TRANSFER_H_
