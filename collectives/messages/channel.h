// What two ranks tell each other about their messages, and the way that it goes.

#ifndef SHOAL_COLLECTIVES_MESSAGES_CHANNEL_H_
#define SHOAL_COLLECTIVES_MESSAGES_CHANNEL_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/dtype.h"

namespace shoal {

// A message up to this size is small on every channel: it ends without its receive.
inline constexpr size_t kEagerBytes = size_t{64} << 10;

struct Frame {
  enum class Type : uint8_t {
    // From a message's sender.
    kEager,     // Its envelope, and the first of its data.
    kAnnounce,  // Its envelope alone. The data waits for kAccept.
    kData,      // More of its data.
    kStalled,   // It has been waiting for kAccept, and asks for up to `bytes` of heap.
    // From its receiver.
    kAccept,
    kDelivered,  // All of it has arrived. Only between machines.
    // From a receiver that is over its budget for unexpected messages, and that has room again.
    kThrottle,
    kResume,
    // See send_cycles.cc.
    kProbe,
    kCycle,
    // From the channel itself: ReceiveBulk has ended.
    kArrived,
  };

  static constexpr size_t kLongestData = size_t{32} << 10;

  // A message's envelope is its tag, its size and its dtype.
  int64_t tag = 0;
  uint64_t bytes = 0;
  uint64_t id = 0;  // Among its sender's messages.
  Type type = {};
  DType dtype = {};

  // Set by the channel.
  uint16_t length = 0;  // Of the data that comes with this frame.
  uint32_t sequence = 0;
};

// Frames to and from one peer, in order. It never waits, and is for one thread at a time. When the
// peer has made progress possible, this rank's message event is notified. A peer on this machine
// then also has its bit in this rank's `active_peers`.
class Channel {
 public:
  // What is `remote` could be lost if its sender exited, so the receiver confirms each message; and
  // the data of an announced one goes in bulk, not in frames.
  Channel(bool remote, size_t eager_bytes) : remote(remote), eager_bytes(eager_bytes) {}
  virtual ~Channel() = default;

  // Must succeed before a Write with that much data.
  virtual absl::Status Prepare(size_t /*bytes*/) { return absl::OkStatus(); }

  // Sends `frame` with the start of `data`, and returns how much. Nothing if there is no room.
  virtual std::optional<size_t> Write(Frame frame, Bytes data) = 0;

  // The same, but all of `data` or nothing, and only if that is as good as delivered. It needs no
  // Prepare.
  virtual bool WriteWhole(const Frame& /*frame*/, Bytes /*data*/) { return false; }

  // The next frame, or null. It stays the next, and valid, until Consume has copied its data.
  virtual const Frame* Peek() = 0;
  virtual void Consume(std::byte* destination) = 0;

  // After writing or consuming: Notify wakes the peer if it has something pending, and Wake anyway.
  virtual void Notify() {}
  virtual void Wake() {}

  // Only if remote. The two ranks must call these in the same order.
  virtual void SendBulk(uint64_t /*id*/, Bytes /*data*/) {}
  virtual void ReceiveBulk(uint64_t /*id*/, Bytes /*data*/) {}

  // Once this has returned, no memory of a bulk transfer is touched. The channel is of no more use.
  virtual void Stop() {}

  bool IsSmall(size_t bytes) const { return bytes <= std::max(eager_bytes, kEagerBytes); }

  const bool remote;
  const size_t eager_bytes;  // Up to this size, a message travels with its envelope.
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_MESSAGES_CHANNEL_H_
