#ifndef SHOAL_ALLOCATOR_BLOCK_TABLE_H_
#define SHOAL_ALLOCATOR_BLOCK_TABLE_H_

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "allocator/attachments.h"
#include "allocator/block.h"
#include "allocator/handoffs.h"
#include "allocator/heap.h"
#include "allocator/memory.h"
#include "allocator/segment.h"
#include "allocator/stats.h"
#include "allocator/ticket.h"
#include "base/deadline.h"
#include "base/unique_fd.h"
#include "stream/stream.h"

namespace shoal::allocator {

// Every block that this process holds, owned or imported, behind one lock. It implements
// allocator.h and placement.h, which give the contracts. It is never destroyed, and unlike most of
// Shoal's state it carries on in a forked child, whose inherited blocks become imports.
class BlockTable {
 public:
  // Where a peer finds an address of this process.
  struct Location {
    Token segment;
    ipc::FdHandle handle;
    uint64_t offset;
  };

  static BlockTable& Get();
  // Null until Get is called.
  static BlockTable* IfUsed() { return instance_.load(std::memory_order_acquire); }

  absl::StatusOr<BlockRef> Allocate(size_t bytes, const Memory& memory);
  BlockRef Find(const void* pointer);
  absl::StatusOr<Ticket> Export(const void* pointer);
  absl::StatusOr<BlockRef> Import(const Ticket& ticket, Deadline deadline);
  bool IsOpen(const Ticket& ticket);
  bool HasOpenTickets();
  void RecordStream(const void* pointer, const Stream& stream);
  std::optional<Location> Locate(const void* pointer, size_t bytes);
  absl::StatusOr<std::shared_ptr<Segment>> Attach(const Token& id, const ipc::FdHandle& handle,
                                                  Deadline deadline);
  void EmptyCache();
  AllocatorStats Stats();

 private:
  struct Entry : Block {
    std::shared_ptr<Segment> segment;
    std::weak_ptr<Entry> self;
    Heap* heap = nullptr;  // Where it goes back to, unless it is imported.
    bool imported = false;
    std::optional<uint32_t> record;  // An import's reference in the segment's ledger.
    bool passed_on = false;          // By a ticket or a fork.
    bool kept_for_good = false;      // A forked child may hold it without the ledger knowing.
    std::vector<Stream> streams;
    std::vector<Event> events;  // What the streams had queued when the block was dropped.

    void Record(const Stream& stream) {
      if (std::ranges::count(streams, stream) == 0) streams.push_back(stream);
    }
    bool Drained();  // Whether the streams are done with a block that has been dropped.
    Ledger::Extent extent() const { return {static_cast<uint64_t>(data - segment->data()), size}; }
  };

  BlockTable() = default;

  void Drop(std::unique_ptr<Entry> entry);
  [[noreturn]] void Tend();

  // These need the lock. No BlockRef may be dropped under it, since the last one calls Drop.
  BlockRef Publish(std::unique_ptr<Entry> entry);
  Entry* Lookup(const void* pointer) const;
  std::shared_ptr<Segment> FindSegment(const Token& id);
  void Release(std::unique_ptr<Entry> entry);
  void ReleaseDrained();
  void StartTending();

  // The lock is held from BeforeFork until one of the other two returns.
  void BeforeFork();
  void AfterForkInParent();
  void AfterForkInChild();

  static std::atomic<BlockTable*> instance_;

  std::mutex mutex_;
  std::map<Memory, Heap> heaps_;
  Handoffs handoffs_;
  Attachments attachments_;
  std::map<const std::byte*, Entry*> held_;
  std::vector<std::unique_ptr<Entry>> draining_;  // Dropped, and still in use by a stream.
  std::vector<std::unique_ptr<Entry>> kept_;      // Dropped, and kept for good.
  bool tending_ = false;
  uint64_t imported_bytes_ = 0;
  uint64_t exports_ = 0;
  uint64_t imports_ = 0;

  // A pipe, open during a fork, that the child closes when it has references of its own.
  UniqueFd fork_reader_;
  UniqueFd fork_writer_;
};

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_BLOCK_TABLE_H_
