// Implements shoal/memory.h.

#include "allocator/allocator.h"
#include "backend/api/conversions.h"

namespace shoal::v1 {
namespace {

BlockRef PublicBlock(shoal::BlockRef core) {
  if (core == nullptr) return nullptr;
  const Block block = {core->data, core->size, core->gpu};
  const auto held = std::make_shared<std::pair<Block, shoal::BlockRef>>(block, std::move(core));
  return {held, &held->first};
}

}  // namespace

StatusOr<BlockRef> Allocate(size_t bytes, const Memory& memory) {
  const shoal::Memory core = {static_cast<shoal::Memory::Kind>(memory.kind), memory.gpu};
  return ToPublic(shoal::Allocate(bytes, core), PublicBlock);
}

BlockRef FindBlock(const void* pointer) { return PublicBlock(shoal::FindBlock(pointer)); }

StatusOr<std::string> Export(const void* pointer) { return ToPublic(shoal::Export(pointer)); }

StatusOr<BlockRef> Import(std::string_view ticket, Duration timeout) {
  return ToPublic(shoal::Import(ToCore(ticket), Deadline::After(timeout)), PublicBlock);
}

Status AwaitImports(Duration timeout) {
  return Access::Wrap(shoal::AwaitImports(Deadline::After(timeout)));
}

void RecordStream(const void* pointer, const Stream& stream) {
  shoal::RecordStream(pointer, Access::Core(stream));
}

void EmptyCache() { shoal::EmptyCache(); }

AllocatorStats GetAllocatorStats() {
  const shoal::AllocatorStats core = shoal::GetAllocatorStats();
  return {.allocated_bytes = core.allocated_bytes,
          .peak_allocated_bytes = core.peak_allocated_bytes,
          .lent_bytes = core.lent_bytes,
          .cached_bytes = core.cached_bytes,
          .imported_bytes = core.imported_bytes,
          .segments = core.segments,
          .imported_segments = core.imported_segments,
          .allocations = core.allocations,
          .cache_hits = core.cache_hits,
          .exports = core.exports,
          .imports = core.imports};
}

}  // namespace shoal::v1
