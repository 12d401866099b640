#include "allocator/ledger.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shoal::allocator {
namespace {

// A record's state is 0 when it is free. Otherwise it is a serial number (32 bits) that tells one
// holder's tickets apart, the holder (29 bits), and the kind (3 bits).
enum Kind : uint8_t { kWriting = 1, kTicket, kReference, kPassedOn };

constexpr uint64_t kFree = 0;
constexpr uint32_t kMaxHolderId = (1U << 29) - 1;
constexpr size_t kFirstRecords = 128;

uint64_t State(Kind kind, uint32_t holder, uint32_t serial = 0) {
  return uint64_t{serial} << 32 | uint64_t{holder} << 3 | kind;
}
Kind KindOf(uint64_t state) { return static_cast<Kind>(state & 7); }
uint32_t HolderOf(uint64_t state) { return (state >> 3) & kMaxHolderId; }

}  // namespace

absl::Status SenderGoneError() {
  return absl::NotFoundError(
      "its sender exited or died before it was received. Keep the sending process alive until the "
      "receiver has it");
}

absl::Status TicketUsedError() {
  return absl::FailedPreconditionError(
      "the ticket was used already. Each can be received once: send again for each receiver");
}

size_t Ledger::Footprint(size_t capacity) { return sizeof(Header) + capacity * sizeof(Record); }

Ledger::Ledger(const ipc::SharedMemory& memory, size_t offset, size_t capacity)
    : memory_(memory),
      header_(reinterpret_cast<Header*>(memory.data() + offset)),
      records_(reinterpret_cast<Record*>(header_ + 1)),
      capacity_(capacity) {}

absl::Status Ledger::TakeOwnership() {
  SHOAL_RETURN_IF_ERROR(memory_.TakeLivenessLock(kOwnerId));
  holder_id_ = kOwnerId;
  return absl::OkStatus();
}

absl::Status Ledger::BecomeHolder() {
  if (holder_id_.has_value()) return absl::OkStatus();
  const uint64_t holder = header_->guests.fetch_add(1) + 1;
  if (holder == kOwnerId || holder > kMaxHolderId) {
    return absl::ResourceExhaustedError("too many processes have used one shared segment");
  }
  SHOAL_RETURN_IF_ERROR(memory_.TakeLivenessLock(static_cast<int>(holder)));
  holder_id_ = holder;
  return absl::OkStatus();
}

bool Ledger::HasGuests() const {
  for (uint64_t holder = std::min<uint64_t>(header_->guests.load(), kMaxHolderId); holder > 0;
       --holder) {
    if (memory_.HeldByAnotherProcess(static_cast<int>(holder))) return true;
  }
  return false;
}

void Ledger::ForgetHolderId() {
  holder_id_.reset();
  may_have_open_claims_ = false;
}

bool Ledger::Present(uint32_t holder) const {
  return holder == holder_id_ || memory_.HeldByAnotherProcess(static_cast<int>(holder));
}

size_t Ledger::RecordsInUse() const {
  return std::min(capacity_, kFirstRecords << std::min<uint64_t>(header_->doublings.load(), 32));
}

absl::StatusOr<uint32_t> Ledger::Write(Extent extent, uint64_t state) {
  for (int laps_at_capacity = 0; laps_at_capacity < 3;) {
    uint64_t doublings = header_->doublings.load();
    const size_t in_use = RecordsInUse();
    while (cursor_ < in_use) {
      const size_t index = cursor_++;
      Record& record = records_[index];
      uint64_t seen = record.state.load(std::memory_order_relaxed);
      if (seen != kFree ||
          !record.state.compare_exchange_strong(seen, State(kWriting, *holder_id_))) {
        continue;
      }
      record.offset.store(extent.offset, std::memory_order_release);
      record.size.store(extent.size, std::memory_order_release);
      record.state.store(state, std::memory_order_release);
      ++written_this_lap_;
      return index;
    }
    if (written_this_lap_ < in_use / 4) {
      if (owned() || !OwnerPresent()) Sweep();
      if (in_use < capacity_) {
        header_->doublings.compare_exchange_strong(doublings, doublings + 1);
      } else {
        ++laps_at_capacity;
      }
    }
    cursor_ = 0;
    written_this_lap_ = 0;
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("one shared segment has ", capacity_,
                   " tickets and references outstanding. Receive or drop some of what was sent"));
}

absl::StatusOr<Ledger::Claim> Ledger::Issue(Extent extent) {
  SHOAL_RETURN_IF_ERROR(BecomeHolder());
  const uint64_t state = State(kTicket, *holder_id_, ++serial_);
  SHOAL_ASSIGN_OR_RETURN(const uint32_t index, Write(extent, state));
  may_have_open_claims_ = true;
  return Claim{extent, index, state};
}

bool Ledger::HasOpenClaims() {
  may_have_open_claims_ =
      may_have_open_claims_ &&
      std::any_of(records_, records_ + RecordsInUse(), [&](const Record& record) {
        const uint64_t state = record.state.load(std::memory_order_acquire);
        return KindOf(state) == kTicket && HolderOf(state) == holder_id_;
      });
  return may_have_open_claims_;
}

bool Ledger::IsOpen(const Claim& claim) const {
  return claim.index < RecordsInUse() && records_[claim.index].state.load() == claim.state &&
         Present(HolderOf(claim.state));
}

absl::StatusOr<uint32_t> Ledger::Redeem(const Claim& claim) {
  if (claim.index >= RecordsInUse() || KindOf(claim.state) != kTicket) {
    return absl::InvalidArgumentError("the ticket is damaged");
  }
  SHOAL_RETURN_IF_ERROR(BecomeHolder());
  // The data may well be intact, but an answer that depends on the owner's last sweep would make
  // programs fail at random.
  if (!Present(HolderOf(claim.state))) return SenderGoneError();
  Record& record = records_[claim.index];
  uint64_t expected = claim.state;
  if (record.state.load(std::memory_order_acquire) == expected &&
      record.offset.load(std::memory_order_relaxed) == claim.extent.offset &&
      record.size.load(std::memory_order_relaxed) == claim.extent.size &&
      record.state.compare_exchange_strong(expected, State(kReference, *holder_id_))) {
    return claim.index;
  }
  if (!Present(HolderOf(claim.state))) return SenderGoneError();
  return TicketUsedError();
}

absl::StatusOr<uint32_t> Ledger::Hold(Extent extent) {
  SHOAL_RETURN_IF_ERROR(BecomeHolder());
  return Write(extent, State(kReference, *holder_id_));
}

void Ledger::Release(uint32_t record, bool passed_on) {
  // Conditional, in case the program closed the segment's descriptor and so lost the record.
  uint64_t expected = State(kReference, *holder_id_);
  records_[record].state.compare_exchange_strong(expected,
                                                 passed_on ? State(kPassedOn, *holder_id_) : kFree);
}

// True if it cleared a record, whose block a second sweep may find free.
bool Ledger::SweepOnce(std::vector<uint64_t>& pinned) {
  pinned.clear();
  std::map<uint32_t, bool> present;
  bool cleared = false;
  const size_t in_use = RecordsInUse();
  for (size_t index = 0; index < in_use; ++index) {
    Record& record = records_[index];
    uint64_t state = record.state.load(std::memory_order_acquire);
    if (state == kFree) continue;
    // If the record has been rewritten since, what it held was released and needs no pin.
    pinned.push_back(record.offset.load(std::memory_order_acquire));
    if (KindOf(state) != kPassedOn) {
      const auto [known, added] = present.try_emplace(HolderOf(state));
      if (added) known->second = Present(HolderOf(state));
      if (known->second) continue;
    }
    cleared |= record.state.compare_exchange_strong(state, kFree);
  }
  return cleared;
}

std::vector<uint64_t> Ledger::Sweep() {
  std::vector<uint64_t> pinned;
  if (SweepOnce(pinned)) SweepOnce(pinned);
  std::ranges::sort(pinned);
  return pinned;
}

}  // namespace shoal::allocator
