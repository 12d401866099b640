#include "allocator/pool.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "base/status.h"

namespace shoal::allocator {
namespace {

Range WholePagesIn(Range range) {
  const size_t skipped = -reinterpret_cast<uintptr_t>(range.start) % PageSize();
  if (skipped >= range.size) return {range.start, 0};
  return {range.start + skipped, (range.size - skipped) / PageSize() * PageSize()};
}

}  // namespace

absl::StatusOr<Range> Pool::TakeVacant(size_t size) {
  if (std::byte* start = vacant_.Take(size)) return Range{start, size};
  // Segments grow with the pool, so that descriptors grow with the logarithm of its size. They
  // start small because one surviving block keeps all the pages of a dead owner's segment.
  size_t total = 0;
  for (const auto& [start, segment] : segments_) total += segment->size();
  // Those of CUDA take their memory at once, so they grow more slowly.
  const size_t share = std::bit_floor(total / (memory_ == Memory() ? 2 : 8));
  const size_t segment_size = std::max({size, limits_.first_segment_bytes, share});
  SHOAL_ASSIGN_OR_RETURN(std::shared_ptr<Segment> segment, Segment::Create(segment_size, memory_));
  std::byte* const start = segment->data();
  segments_.emplace(start, std::move(segment));
  if (segment_size > size) vacant_.Add({start + size, segment_size - size});
  return Range{start, size};
}

void Pool::Cache(Range range) {
  if (range.size > limits_.cache_bytes && WholePagesIn(range).size == range.size) {
    return Vacate(range);
  }
  cached_.Add(range);
  // Trim sorts the cache, so it makes room for many more ranges.
  untrimmable_bytes_ = std::min(untrimmable_bytes_, cached_.bytes() - range.size);
  if (cached_.bytes() > limits_.cache_bytes + untrimmable_bytes_) Trim(limits_.cache_bytes / 4 * 3);
}

void Pool::Vacate(Range range) {
  const Segment& segment = *SegmentOf(range.start);
  segment.Decommit(range.start, range.size);
  const Range merged = vacant_.Add(range);
  if (merged.size == segment.size()) {
    vacant_.Remove(merged);
    segments_.erase(merged.start);
  }
}

void Pool::Trim(size_t keep) {
  for (const Range range : cached_.OldestFirst()) {
    if (cached_.bytes() <= keep) break;
    const Range pages = WholePagesIn(range);
    if (pages.size == 0) continue;
    cached_.Remove(pages);
    Vacate(pages);
  }
  untrimmable_bytes_ = cached_.bytes() - std::min(cached_.bytes(), keep);
}

const std::shared_ptr<Segment>& Pool::SegmentOf(std::byte* address) const {
  return std::prev(segments_.upper_bound(address))->second;
}

}  // namespace shoal::allocator
