// A caching allocator of memory that processes share. Everything here is thread-safe.
//
// A block is reused only when this process has dropped it, the streams that recorded it have
// caught up, its tickets are used, and every process that imported it has dropped it or died. A
// forked child holds the blocks that it inherits as if it had imported them.
//
// A block on a GPU is ordered with the calling thread's current stream there: Allocate, Export and
// Import record that stream, and the importer's waits for what the exporter's had queued. It is
// valid only while the process that allocated it lives.

#ifndef SHOAL_ALLOCATOR_ALLOCATOR_H_
#define SHOAL_ALLOCATOR_ALLOCATOR_H_

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "allocator/block.h"
#include "allocator/memory.h"
#include "allocator/stats.h"
#include "base/deadline.h"
#include "stream/stream.h"

namespace shoal {

// A block whose pages are reserved. ResourceExhausted if the machine, cgroup or GPU lacks them.
absl::StatusOr<BlockRef> Allocate(size_t bytes, const Memory& memory = {});

// The owned or imported block that `pointer` lies in, or null. One atomic load in a process that
// has never used the allocator.
BlockRef FindBlock(const void* pointer);

// Keeps the block that `pointer` lies in from being reused or unmapped. Null for other memory.
inline std::shared_ptr<const void> Retain(const void* pointer) { return FindBlock(pointer); }

// A ticket for the whole block that `pointer` lies in, good for one Import by a process of the
// same user on this machine. It pins the block until then, or until this process ends. To cancel
// a ticket, import it.
absl::StatusOr<std::string> Export(const void* pointer);

// The block that `ticket` names, which from now on outlives its sender. Only the first import from
// a segment talks to the sender, and so can wait. NotFound if the sender is gone, InvalidArgument
// for a damaged ticket, FailedPrecondition for a used one, PermissionDenied for another user's.
absl::StatusOr<BlockRef> Import(absl::string_view ticket, Deadline deadline);

// Whether `ticket`, which this process made, is still to be imported.
bool AwaitsImport(absl::string_view ticket);

// Waits until every ticket that this process made has been imported, after which it may end.
absl::Status AwaitImports(Deadline deadline);

// Says that `stream` uses the block that `pointer` lies in. When this process drops the block, it
// stays mapped, and no process reuses it, until the work that the stream had by then has ended.
// Does nothing for null, or for memory that is not Shoal's.
void RecordStream(const void* pointer, const Stream& stream);

// Returns cached pages to the system, and unmaps the segments that nothing here uses. Where
// that includes memory of CUDA's, it may wait for the GPU.
void EmptyCache();

// Takes back what streams and other processes have let go of, and returns the figures.
AllocatorStats GetAllocatorStats();

}  // namespace shoal

#endif  // SHOAL_ALLOCATOR_ALLOCATOR_H_
