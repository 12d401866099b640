// Who holds which blocks of a segment, kept in the segment itself so that handing a block over
// takes no message, no lock, and no help from its owner.
//
// Each process that takes part is a *holder*, with an id and the liveness lock of that number (see
// ipc::SharedMemory). The owner's id is 0, and none is used twice. A *record* pins one block on
// behalf of one holder, and is void once that holder has gone. It starts as the sender's ticket,
// and one compare-and-swap makes it the receiver's reference. The owner reuses a block when a
// *sweep* of the records finds none for it.
//
// A sweep is not a snapshot. A receiver could pass the block on in a record that the sweep has
// gone by, and release its own before the sweep gets there. So a reference that was ever passed
// on, or whose holder died, pins its block for one more sweep, and the next sees what it left.

#ifndef SHOAL_ALLOCATOR_LEDGER_H_
#define SHOAL_ALLOCATOR_LEDGER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "ipc/shared_memory.h"

namespace shoal::allocator {

// One process's access to the records. Not thread-safe; other processes may act at any time.
class Ledger {
 public:
  // A range of the segment's data.
  struct Extent {
    uint64_t offset;
    uint64_t size;
  };

  // What entitles its bearer to one reference.
  struct Claim {
    Extent extent;
    uint64_t index;
    uint64_t state;
  };

  // The bytes that `capacity` records take.
  static size_t Footprint(size_t capacity);

  // Over Footprint(capacity) bytes at `offset` in `memory`, which started as zeros. `memory` must
  // outlive the ledger.
  Ledger(const ipc::SharedMemory& memory, size_t offset, size_t capacity);

  // Makes this process the owner. Call it before any other process can see the memory.
  absl::Status TakeOwnership();
  bool owned() const { return holder_id_ == kOwnerId; }
  // False once the owner has died or retired the segment.
  bool OwnerPresent() const { return Present(kOwnerId); }

  // Gives this process a holder id, unless it has one.
  absl::Status BecomeHolder();
  // Whether a process other than the owner has one.
  bool HasGuests() const;

  // Pins a block that this process holds, until the claim is redeemed or this process goes.
  absl::StatusOr<Claim> Issue(Extent extent);
  // Whether a claim that this process issued is still to be redeemed.
  bool HasOpenClaims();
  bool IsOpen(const Claim& claim) const;

  // Turns a claim into this process's reference, and returns its record.
  absl::StatusOr<uint32_t> Redeem(const Claim& claim);

  // A reference to a block that is pinned by other means until this returns.
  absl::StatusOr<uint32_t> Hold(Extent extent);

  // `passed_on` says whether the reference has vouched for an Issue or a child's Hold.
  void Release(uint32_t record, bool passed_on);

  // Clears void records, and returns the sorted offsets of the blocks that are pinned. A block that
  // is missing, and that the owner had let go before the call, is free. Only for the owner, or for
  // anyone once the owner is gone.
  std::vector<uint64_t> Sweep();

  // In a forked child: gives up the parent's holder id, which the child never held.
  void ForgetHolderId();

 private:
  static constexpr uint32_t kOwnerId = 0;

  struct alignas(64) Header {
    std::atomic<uint64_t> guests;     // Holder ids given out, besides the owner's.
    std::atomic<uint64_t> doublings;  // Of the number of records in use.
  };

  struct Record {
    std::atomic<uint64_t> state;
    std::atomic<uint64_t> offset;
    std::atomic<uint64_t> size;
  };
  static_assert(sizeof(Record) == 24 && std::atomic<uint64_t>::is_always_lock_free);

  bool Present(uint32_t holder) const;
  size_t RecordsInUse() const;
  absl::StatusOr<uint32_t> Write(Extent extent, uint64_t state);
  bool SweepOnce(std::vector<uint64_t>& pinned);

  const ipc::SharedMemory& memory_;
  Header* const header_;
  Record* const records_;
  const size_t capacity_;

  std::optional<uint32_t> holder_id_;
  uint32_t serial_ = 0;
  bool may_have_open_claims_ = false;
  // Write goes round the records, and makes room when a lap finds few that are free.
  size_t cursor_ = 0;
  size_t written_this_lap_ = 0;
};

// Why Redeem refuses a claim that was once good.
absl::Status SenderGoneError();
absl::Status TicketUsedError();

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_LEDGER_H_
