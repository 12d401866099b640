// What lies where in the memory of a group's call record. It holds no tensor data and no token.
// `shoal status` reads it from outside: change python/_shoal_command/record.py, and kFormat, with
// it.
//
//   Header | a region for each of the machine's ranks | the group, as JSON | a ForwardedRing for
//   each region:  RankRecord | the nanoseconds that it has waited for each rank of the group

#ifndef SHOAL_COLLECTIVES_GROUP_RECORD_LAYOUT_H_
#define SHOAL_COLLECTIVES_GROUP_RECORD_LAYOUT_H_

#include <time.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace shoal::record {

inline constexpr uint64_t kFormat = 1;

// How many collectives are kept, and how many messages.
inline constexpr size_t kCollectives = 64;
inline constexpr size_t kMessages = 128;

// A host runs far ahead of its GPU.
inline constexpr size_t kForwarded = 1024;

enum class State : uint8_t { kRunning, kDone, kFailed };

// Which of the program's threads sleeps until a call ends. Another may be a listener, which holds
// nothing up.
inline constexpr uint8_t kMainThread = 1;
inline constexpr uint8_t kOtherThread = 2;

// Nanoseconds on the monotonic clock, to the kernel's last tick (1 to 10 ms). That takes a quarter
// of the exact clock's time, and no system call whatever the clock source.
inline int64_t Now() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// One collective or message. Each kind is numbered from 1. `number` is 0 while the entry is being
// replaced, so a reader that finds the same number before and after the rest has read one call.
struct alignas(64) Entry {
  std::atomic<uint64_t> number;
  std::array<std::atomic<uint64_t>, 3> signature;  // The bytes of a Signature.
  std::atomic<int64_t> began;
  std::atomic<int64_t> ended;  // For a message that is running and awaited: when that wait began.
  std::atomic<State> state;
  std::atomic<uint8_t> route;    // The Route of a collective that is done.
  std::atomic<uint8_t> awaited;  // 0, kMainThread or kOtherThread.
  std::atomic<uint64_t> after;   // How many collectives had begun before this message.
};

// One ForwardedCall. `position` guards it as `number` guards an Entry.
struct alignas(64) ForwardedEntry {
  std::atomic<uint64_t> position;
  std::array<std::atomic<uint64_t>, 3> signature;
  std::atomic<int64_t> began;
  std::atomic<uint64_t> number_and_flags;  // The flags are the low byte.
  std::atomic<uint64_t> hash;
};

// It has no pages until its rank forwards a call.
using ForwardedRing = std::array<ForwardedEntry, kForwarded>;

// A text that is cut to fit, and padded with zeros.
template <size_t kSize>
using Text = std::array<std::atomic<char>, kSize>;

// The bits of RankRecord::flags.
inline constexpr uint32_t kLocked = 1;  // It holds a record lock on the byte of its index.
inline constexpr uint32_t kLeft = 2;    // It has left the group in good order.

// Written by its rank alone.
struct RankRecord {
  // How many of each have begun.
  alignas(128) std::atomic<uint64_t> collective_count;
  std::atomic<uint64_t> message_count;
  std::atomic<uint64_t> forwarded_count;

  // The last step of each parity in which it found a peer late: see Lockstep.
  std::array<std::atomic<uint64_t>, 2> waited_in_step;

  // The last collective in which it waited for another machine, and the rank of its longest such
  // wait.
  std::atomic<uint64_t> remote_wait_call;
  std::atomic<int64_t> remote_wait_rank;

  std::atomic<int64_t> joined;
  std::atomic<uint32_t> pid;  // In its own PID namespace.
  std::atomic<uint32_t> flags;

  std::atomic<uint32_t> queued;  // Started calls that have not begun to run.
  std::atomic<uint32_t>
      waiters;  // Threads that sleep until a started call ends. Main adds 1 << 16.
  std::atomic<uint32_t> unlisted;  // Pending messages that have no entry.

  // The ranks for which the running collective has been waiting long: how many, and the first.
  std::atomic<uint32_t> late_count;
  std::array<std::atomic<int32_t>, 42> late;

  Text<256> description;
  Text<512> failure;

  std::array<Entry, kCollectives> collectives;  // Each at its number, modulo the size.
  std::array<Entry, kMessages> messages;        // In no order.
};

struct alignas(128) Header {
  uint64_t format;
  uint64_t region_bytes;
  uint64_t json_offset;
  uint64_t json_bytes;
  uint64_t forwarded_offset;

  // Of the last warning about a long wait, by any rank: the time, and the collective's number.
  std::atomic<int64_t> warned_at;
  std::atomic<uint64_t> warned_of;
};

static_assert(sizeof(Entry) == 64 && offsetof(Entry, state) == 48 && sizeof(ForwardedEntry) == 64);
static_assert(sizeof(Header) == 128 && offsetof(RankRecord, late) == 88 &&
              offsetof(RankRecord, description) == 256 &&
              offsetof(RankRecord, collectives) == 1024);
static_assert(std::atomic<uint64_t>::is_always_lock_free);

}  // namespace shoal::record

#endif  // SHOAL_COLLECTIVES_GROUP_RECORD_LAYOUT_H_
