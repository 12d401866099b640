#ifndef SHOAL_ALLOCATOR_FREE_RANGES_H_
#define SHOAL_ALLOCATOR_FREE_RANGES_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

namespace shoal::allocator {

struct Range {
  std::byte* start;
  size_t size;

  std::byte* end() const { return start + size; }
};

// A set of addresses, as ranges that merge when they touch. Not thread-safe.
class FreeRanges {
 public:
  // Returns the range that `range`, which must be new and not empty, has become part of.
  Range Add(Range range);

  // Takes away `range`, which must lie inside one of the ranges.
  void Remove(Range range);

  // Splits `size` bytes off the front of the smallest range that has them. Null if none has.
  std::byte* Take(size_t size);

  // Every range, beginning with the one that has gone longest without being added to.
  std::vector<Range> OldestFirst() const;

  size_t bytes() const { return bytes_; }

 private:
  struct Entry {
    size_t size;
    uint64_t added;
  };
  using ByStart = std::map<std::byte*, Entry>;

  void Insert(Range range, uint64_t added);
  void Erase(ByStart::iterator entry);

  ByStart by_start_;
  std::set<std::pair<size_t, std::byte*>> by_size_;
  size_t bytes_ = 0;
  uint64_t additions_ = 0;
};

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_FREE_RANGES_H_
