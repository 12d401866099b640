// Lets a peer read this process's blocks where they lie, for the length of a call. Unlike a ticket,
// a placement pins nothing and may be used any number of times. Thread-safe.

#ifndef SHOAL_ALLOCATOR_PLACEMENT_H_
#define SHOAL_ALLOCATOR_PLACEMENT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/token.h"
#include "ipc/endpoint.h"

namespace shoal {

// Two placements name the same byte exactly when `segment` and `offset` are equal, whichever
// processes made them.
struct Placement {
  Token segment;
  uint64_t offset = 0;
  ipc::FdHandle handle;  // Of the process that located it.
};

static_assert(std::has_unique_object_representations_v<Placement> && sizeof(Placement) == 56);

// Where a range lies, if it is wholly inside one owned or imported block. Good for as long as this
// process holds the block. One atomic load in a process that has never used the allocator.
std::optional<Placement> Locate(const void* pointer, size_t bytes);

// The `bytes` at `placement`, mapped until the result is dropped; the process that located them
// must keep them from being reused. The first view of a segment fetches it from that process, and
// later ones make no system call. OutOfRange if they are not all inside the segment.
absl::StatusOr<std::shared_ptr<const std::byte>> View(const Placement& placement, size_t bytes,
                                                      Deadline deadline);

}  // namespace shoal

#endif  // SHOAL_ALLOCATOR_PLACEMENT_H_
