// What lies where in a group's shared memory. Zeroed memory is a valid start for all of it.
//
//   GroupHeader | region of rank 0 | region of rank 1 | ... | log
//   region:  RankHeader | a RingState for each destination | 2 slots | a ring for each destination
//            | in a large group, the spare areas

#ifndef SHOAL_COLLECTIVES_GROUP_LAYOUT_H_
#define SHOAL_COLLECTIVES_GROUP_LAYOUT_H_

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/event_count.h"
#include "base/token.h"
#include "collectives/overlap.h"
#include "collectives/signature.h"

namespace shoal::shm {

// Past this, each rank's share of a slot would fall under a page.
inline constexpr int kMaxRanks = 256;

inline constexpr size_t kCacheLine = 64;
// Words with different writers are kept two lines apart, as CPUs fetch lines in pairs.
inline constexpr size_t kFalseSharingBytes = 2 * kCacheLine;
inline constexpr size_t kPage = 4096;

constexpr size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

struct GroupHeader {
  // 0, or 1 + the rank whose RankHeader holds the group's first failure.
  alignas(kFalseSharingBytes) std::atomic<uint32_t> failed_by;

  // Notified when a step of that parity completes.
  struct alignas(kFalseSharingBytes) StepEvent : EventCount {};
  std::array<StepEvent, 2> step_events;
};

struct RankHeader {
  alignas(kFalseSharingBytes) Token process;  // Equal for ranks that are threads of one process.
  std::atomic<uint32_t> left;                 // Set when the rank leaves in good order.
  std::atomic<int32_t> cpu;                   // Where it last ran. Only a hint.
  pthread_mutex_t exit_notice;                // See GroupSegment::ExitNotice.

  // Notified when a ring that it reads or writes has moved.
  alignas(kFalseSharingBytes) EventCount message_event;
  // A bit for each rank, which sets it when it has moved one of their two rings. This rank looks
  // only at the rings of those, and clears the bits of ranks that have fallen quiet.
  std::array<std::atomic<uint64_t>, kMaxRanks / 64> active_peers;

  uint32_t spares_taken;  // See Layout::kSpareBytes. For this rank alone.

  // From EncodeError. Written once, before `failed_by` points here.
  alignas(kFalseSharingBytes) uint32_t failure_size;
  std::array<char, 7168> failure;
};

// The part of a step that shares a cache line with its number, so that a tiny call costs one
// transfer between cores.
struct Head {
  static constexpr size_t kInlineBytes = 32;

  Signature signature;  // Of the call that the step belongs to.
  std::array<std::byte, kInlineBytes> inline_data;
};

// What a rank publishes in one step.
struct Slot {
  static constexpr size_t kDataBytes = size_t{1} << 20;

  alignas(kFalseSharingBytes) std::atomic<uint64_t> step;
  Head head;

  double factor;  // In the first step of a PREMUL_SUM.

  // In a first step whose signature has kPlaced.
  alignas(kFalseSharingBytes) Extents extents;

  alignas(kFalseSharingBytes) std::array<std::byte, kDataBytes> data;
};

// Of the ring from one rank to another: see ShmChannel.
struct RingState {
  alignas(kFalseSharingBytes) std::atomic<uint32_t> open;  // Set once the ring has its pages.
  std::atomic<uint32_t> spare;  // 0, or 1 + the spare area that holds its data.
  alignas(kFalseSharingBytes) std::atomic<uint64_t> frames_read;
  std::atomic<uint64_t> bytes_read;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free);
static_assert(offsetof(Slot, factor) == kCacheLine &&
              offsetof(Slot, data) == 3 * kFalseSharingBytes);
static_assert(sizeof(GroupHeader) <= kPage);

// Offsets from the start of the memory.
class Layout {
 public:
  // In a large group the rings are small, but a rank usually sends data to only a few of its peers.
  // So the first rings that carry data each get a spare area of this size for it.
  static constexpr size_t kSpareBytes = size_t{32} << 10;

  constexpr explicit Layout(size_t ranks)
      : ranks_(ranks),
        spares_(kRingBudget / ranks < kSpareBytes ? kSpares : 0),
        ring_bytes_(
            std::bit_floor(std::min(kLargestRing, (kRingBudget - spares_ * kSpareBytes) / ranks))),
        slots_(RoundUp(sizeof(RankHeader) + ranks * sizeof(RingState), kPage)),
        rings_(RoundUp(slots_ + kPage + 2 * sizeof(Slot), kPage)),
        region_bytes_(rings_ + ranks * ring_bytes_ + spares_ * kSpareBytes) {}

  constexpr size_t total_bytes() const { return LogAt() + log_bytes(); }
  constexpr size_t ring_bytes() const { return ring_bytes_; }  // A power of two.

  constexpr size_t Region(size_t rank) const { return kPage + rank * region_bytes_; }
  // Every rank polls the first line of all the slots. At one offset in their pages, those lines
  // would compete for one set of the cache.
  constexpr size_t SlotAt(size_t rank, uint64_t step) const {
    return Region(rank) + slots_ + rank * kFalseSharingBytes % kPage + step % 2 * sizeof(Slot);
  }
  constexpr size_t RingStateAt(size_t source, size_t destination) const {
    return Region(source) + sizeof(RankHeader) + destination * sizeof(RingState);
  }
  constexpr size_t RingAt(size_t source, size_t destination) const {
    return Region(source) + rings_ + destination * ring_bytes_;
  }

  constexpr size_t spares() const { return spares_; }  // Of each rank.
  constexpr size_t SpareAt(size_t source, size_t index) const {
    return RingAt(source, ranks_) + index * kSpareBytes;
  }

  // For what survivors tell each other: see BroadcastLog. It has no pages until the group shrinks.
  constexpr size_t LogAt() const { return Region(ranks_); }
  constexpr size_t log_bytes() const { return (ranks_ + 4) * (size_t{128} << 10); }

 private:
  static constexpr size_t kLargestRing = size_t{512} << 10;  // Still fits a core's own cache.
  static constexpr size_t kRingBudget = size_t{1536} << 10;  // For all rings of one rank.
  static constexpr size_t kSpares = 16;

  size_t ranks_;
  size_t spares_;
  size_t ring_bytes_;
  size_t slots_;
  size_t rings_;
  size_t region_bytes_;
};

static_assert(Layout(3).total_bytes() < 3 * (size_t{4} << 20) &&
                  Layout(kMaxRanks).total_bytes() < kMaxRanks * (size_t{4} << 20),
              "a group takes under 4 MiB a rank");

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_GROUP_LAYOUT_H_
