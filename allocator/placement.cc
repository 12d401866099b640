#include "allocator/placement.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "allocator/block_table.h"
#include "base/status.h"

namespace shoal {

using allocator::BlockTable;

std::optional<Placement> Locate(const void* pointer, size_t bytes) {
  BlockTable* table = BlockTable::IfUsed();
  if (table == nullptr) return std::nullopt;
  const std::optional<BlockTable::Location> location = table->Locate(pointer, bytes);
  if (!location.has_value()) return std::nullopt;
  return Placement{location->segment, location->offset, location->handle};
}

absl::StatusOr<std::shared_ptr<const std::byte>> View(const Placement& placement, size_t bytes,
                                                      Deadline deadline) {
  SHOAL_ASSIGN_OR_RETURN(std::shared_ptr<allocator::Segment> segment,
                         BlockTable::Get().Attach(placement.segment, placement.handle, deadline));
  if (!segment->Contains(placement.offset, bytes)) {
    return absl::OutOfRangeError(absl::StrCat("a peer named ", bytes, " bytes at offset ",
                                              placement.offset, " of a segment that has ",
                                              segment->size()));
  }
  const std::byte* data = segment->data() + placement.offset;
  return std::shared_ptr<const std::byte>(std::move(segment), data);
}

}  // namespace shoal
