#include "allocator/ticket.h"

#include <array>
#include <bit>

#include "base/wire.h"

namespace shoal::allocator {
namespace {

// Changes whenever the layout of a ticket or a segment does, so that other versions are refused.
constexpr uint64_t kFormat = 0x73686f616c540001;

// Each step is a bijection of the sum, so damage to any one word always shows.
uint64_t Checksum(const Ticket& ticket) {
  uint64_t sum = kFormat;
  for (const uint64_t word : std::bit_cast<std::array<uint64_t, sizeof ticket / 8>>(ticket)) {
    sum = std::rotl((sum ^ word) * 0x9e3779b97f4a7c15, 29);
  }
  return sum;
}

}  // namespace

std::string EncodeTicket(const Ticket& ticket) { return Encode(ticket, Checksum(ticket)); }

absl::StatusOr<Ticket> DecodeTicket(absl::string_view bytes) {
  Ticket ticket = {};
  uint64_t checksum = 0;
  if (!Decode(bytes, ticket, checksum) || checksum != Checksum(ticket)) {
    return absl::InvalidArgumentError("the ticket is damaged, or from another version of Shoal");
  }
  return ticket;
}

}  // namespace shoal::allocator
