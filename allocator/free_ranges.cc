#include "allocator/free_ranges.h"

#include <algorithm>
#include <iterator>

namespace shoal::allocator {

void FreeRanges::Insert(Range range, uint64_t added) {
  if (range.size == 0) return;
  by_start_.emplace(range.start, Entry{range.size, added});
  by_size_.emplace(range.size, range.start);
  bytes_ += range.size;
}

void FreeRanges::Erase(ByStart::iterator entry) {
  bytes_ -= entry->second.size;
  by_size_.erase({entry->second.size, entry->first});
  by_start_.erase(entry);
}

Range FreeRanges::Add(Range range) {
  const auto next = by_start_.lower_bound(range.start);
  if (next != by_start_.begin()) {
    const auto previous = std::prev(next);
    if (previous->first + previous->second.size == range.start) {
      range = {previous->first, previous->second.size + range.size};
      Erase(previous);
    }
  }
  if (next != by_start_.end() && next->first == range.end()) {
    range.size += next->second.size;
    Erase(next);
  }
  Insert(range, ++additions_);
  return range;
}

void FreeRanges::Remove(Range range) {
  const auto entry = std::prev(by_start_.upper_bound(range.start));
  const Range whole = {entry->first, entry->second.size};
  const uint64_t added = entry->second.added;
  Erase(entry);
  Insert({whole.start, static_cast<size_t>(range.start - whole.start)}, added);
  Insert({range.end(), static_cast<size_t>(whole.end() - range.end())}, added);
}

std::byte* FreeRanges::Take(size_t size) {
  const auto best = by_size_.lower_bound({size, nullptr});
  if (best == by_size_.end()) return nullptr;
  std::byte* const start = best->second;
  Remove({start, size});
  return start;
}

std::vector<Range> FreeRanges::OldestFirst() const {
  std::vector<std::pair<std::byte*, Entry>> entries(by_start_.begin(), by_start_.end());
  std::ranges::sort(entries, {}, [](const auto& entry) { return entry.second.added; });
  std::vector<Range> ranges;
  ranges.reserve(entries.size());
  for (const auto& [start, entry] : entries) ranges.push_back({start, entry.size});
  return ranges;
}

}  // namespace shoal::allocator
