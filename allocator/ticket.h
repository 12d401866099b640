// The bytes that carry a block from one process to another.

#ifndef SHOAL_ALLOCATOR_TICKET_H_
#define SHOAL_ALLOCATOR_TICKET_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "allocator/ledger.h"
#include "base/token.h"
#include "cuda/driver.h"
#include "ipc/endpoint.h"

namespace shoal::allocator {

struct Ticket {
  Token segment;
  ipc::FdHandle handle;  // The sender's, who need not be the segment's owner.
  Ledger::Claim claim;
  cuda::IpcHandle written;  // For device memory: see handoffs.h.
};

std::string EncodeTicket(const Ticket& ticket);

// InvalidArgument unless `bytes` are what EncodeTicket made. A pure function.
absl::StatusOr<Ticket> DecodeTicket(absl::string_view bytes);

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_TICKET_H_
