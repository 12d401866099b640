// What lies where in a group's shared memory. Zeroed memory is a valid start for all of it.
//
//   GroupHeader | region of rank 0 | region of rank 1 | ... | log
//   region:  RankHeader | a RingState for each destination | 2 slots | a ring for each destination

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
  constexpr explicit Layout(size_t ranks)
      : ranks_(ranks),
        ring_bytes_(std::bit_floor(std::clamp(kRingBudget / ranks, kSmallestRing, kLargestRing))),
        slots_(RoundUp(sizeof(RankHeader) + ranks * sizeof(RingState), kPage)),
        rings_(RoundUp(slots_ + kPage + 2 * sizeof(Slot), kPage)),
        region_bytes_(rings_ + ranks * ring_bytes_) {}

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

  // For what survivors tell each other: see BroadcastLog. It has no pages until the group shrinks.
  constexpr size_t LogAt() const { return Region(ranks_); }
  constexpr size_t log_bytes() const { return (size_t{1} << 20) + ranks_ * (size_t{128} << 10); }

 private:
  static constexpr size_t kLargestRing = size_t{512} << 10;  // Still fits a core's own cache.
  static constexpr size_t kRingBudget = size_t{1536} << 10;  // For all rings of one rank.
  // In a group so large that this exceeds the budget, a rank sends data to few of its peers, and
  // only the rings to those are given pages.
  static constexpr size_t kSmallestRing = size_t{32} << 10;

  size_t ranks_;
  size_t ring_bytes_;
  size_t slots_;
  size_t rings_;
  size_t region_bytes_;
};

static_assert(Layout(3).total_bytes() < 3 * (size_t{4} << 20) &&
                  Layout(48).total_bytes() < 48 * (size_t{4} << 20),
              "a group of up to 48 ranks takes under 4 MiB a rank");

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_GROUP_LAYOUT_H_
