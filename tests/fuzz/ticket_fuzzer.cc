// Any bytes are either refused as a ticket, or are exactly what encoding their contents gives.

#include <cstdint>
#include <cstdlib>

#include "allocator/ticket.h"
#include "base/wire.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using shoal::allocator::DecodeTicket;
  using shoal::allocator::EncodeTicket;
  absl::string_view bytes(reinterpret_cast<const char*>(data), size);
  if (const auto ticket = DecodeTicket(bytes); ticket.ok() && EncodeTicket(*ticket) != bytes) {
    std::abort();
  }

  // Chance never finds a checksum, so also make a good ticket, and damage it as the rest says.
  shoal::allocator::Ticket ticket = {};
  uint8_t position = 0;
  char flipped = 0;
  if (!shoal::DecodePrefix(bytes, ticket, position, flipped)) return 0;
  std::string encoded = EncodeTicket(ticket);
  char& victim = encoded[position % encoded.size()];
  victim = static_cast<char>(victim ^ flipped);
  if (DecodeTicket(encoded).ok() != (flipped == 0)) std::abort();
  return 0;
}
