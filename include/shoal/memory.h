// A caching allocator of memory that processes share. Everything here is thread-safe.
//
// A block is reused only when this process has dropped it, the streams that recorded it have
// caught up, its tickets are used, and every process that imported it has dropped it or died. A
// forked child holds the blocks that it inherits as if it had imported them.
//
// A block on a GPU is ordered with the calling thread's current stream there: Allocate, Export and
// Import record that stream, and the importer's waits for what the exporter's had queued. It is
// valid only while the process that allocated it lives.

#ifndef SHOAL_MEMORY_H_
#define SHOAL_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "shoal/status.h"
#include "shoal/stream.h"

namespace SHOAL_API_NAMESPACE {

// A kind of memory. By default, ordinary host memory.
struct Memory {
  enum class Kind : uint8_t { kHost, kPinned, kGpu };

  static Memory OnGpu(int gpu) { return {Kind::kGpu, gpu}; }

  // Host memory that every GPU can copy at full speed. `gpu` is one that this process uses anyway.
  // To a process that imports it, it is ordinary.
  static Memory Pinned(int gpu) { return {Kind::kPinned, gpu}; }

  Kind kind = Kind::kHost;
  int gpu = kNoGpu;
};

// Memory that other processes can map. It is aligned to 256 bytes, and holds anything at first.
struct Block {
  std::byte* data;
  size_t size;
  int gpu;  // The one that it is on, or kNoGpu.
};

// Keeps a block valid. Any thread may drop it, also in a forked child or while the process exits.
using BlockRef = std::shared_ptr<const Block>;

// A block whose pages are reserved. kResourceExhausted if the machine, cgroup or GPU lacks them.
StatusOr<BlockRef> Allocate(size_t bytes, const Memory& memory = {});

// The owned or imported block that `pointer` lies in, or null.
BlockRef FindBlock(const void* pointer);

// A ticket for the whole block that `pointer` lies in, good for one Import by a process of the
// same user on this machine. It pins the block until then, or until this process ends. To cancel
// a ticket, import it.
StatusOr<std::string> Export(const void* pointer);

// The block that `ticket` names, which from now on outlives its sender. kNotFound if the sender is
// gone, kInvalidArgument for a damaged ticket, kFailedPrecondition for a used one, and
// kPermissionDenied for another user's.
StatusOr<BlockRef> Import(std::string_view ticket, Duration timeout);

// Waits until every ticket that this process made has been imported, after which it may end.
Status AwaitImports(Duration timeout);

// Says that `stream` uses the block that `pointer` lies in. When this process drops the block, it
// stays mapped, and no process reuses it, until the work that the stream had by then has ended.
// Does nothing for null, or for memory that is not Shoal's.
void RecordStream(const void* pointer, const Stream& stream);

// Returns cached pages to the system. Where that includes memory of CUDA's, it may wait for the
// GPU.
void EmptyCache();

// One process's figures, summed over the kinds of memory. Bytes of its own blocks are counted after
// rounding to a size class.
struct AllocatorStats {
  uint64_t allocated_bytes;  // In its own blocks that it holds, or that a stream still uses.
  uint64_t peak_allocated_bytes;
  uint64_t lent_bytes;      // In its own blocks that only tickets or other processes hold.
  uint64_t cached_bytes;    // Free, and not yet returned to the system.
  uint64_t imported_bytes;  // In blocks that it holds by ticket or by inheritance.
  uint64_t segments;
  uint64_t imported_segments;

  // Totals since the process began.
  uint64_t allocations;
  uint64_t cache_hits;
  uint64_t exports;
  uint64_t imports;
};

// Takes back what streams and other processes have let go of, and returns the figures.
AllocatorStats GetAllocatorStats();

}  // namespace SHOAL_API_NAMESPACE

#endif  // SHOAL_MEMORY_H_
