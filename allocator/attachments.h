#ifndef SHOAL_ALLOCATOR_ATTACHMENTS_H_
#define SHOAL_ALLOCATOR_ATTACHMENTS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/status.h"
#include "allocator/segment.h"
#include "base/token.h"

namespace shoal::allocator {

// The segments of other processes that this one has mapped. One is *idle* when nothing but this
// table refers to it and no ticket from this process depends on it; it stays mapped for the next
// import or view while its owner still uses it. Not thread-safe.
class Attachments {
 public:
  // Null if the segment is not mapped.
  std::shared_ptr<Segment> Find(const Token& id);

  // ResourceExhausted if these segments have most of the process's descriptors, and few are left.
  // A program needs those to report the shortage: a pool that can't start a worker hangs.
  absl::Status CheckRoom() const;

  // Does nothing if it is there already.
  void Add(const std::shared_ptr<Segment>& segment);

  // Unmaps the idle segments whose owner is gone, and the stalest of the rest if they take too
  // many descriptors. With `spare_recent`, those found since the last such call all stay: ranks
  // may be viewing memory that has outlived its owner.
  void Prune(bool spare_recent);

  // Unmaps every idle segment.
  void Clear();

  // In a forked child: see Segment::Inherit.
  void Inherit();

  bool HasOpenTickets() const;
  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    std::shared_ptr<Segment> segment;
    uint64_t found;

    bool Idle() const { return segment.use_count() == 1 && !segment->ledger().HasOpenClaims(); }
  };

  std::map<Token, Entry> entries_;
  uint64_t clock_ = 0;
  uint64_t pruned_ = 0;
};

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_ATTACHMENTS_H_
