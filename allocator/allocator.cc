#include "allocator/allocator.h"

#include <thread>

#include "absl/strings/str_cat.h"
#include "allocator/block_table.h"
#include "allocator/ledger.h"
#include "allocator/segment.h"
#include "allocator/ticket.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "cuda/gpu.h"
#include "ipc/endpoint.h"

namespace shoal {

using allocator::BlockTable;
using allocator::Ticket;

namespace {

// A sender that has died and one that has let go of the segment fail an import alike, but a live
// sender lets go only when its tickets are used.
absl::Status Explain(const absl::Status& failure, const Ticket& ticket, Deadline deadline) {
  if (!absl::IsNotFound(failure) && !absl::IsPermissionDenied(failure)) return failure;
  if (absl::Status probed = ipc::Probe(ticket.handle.address); absl::IsPermissionDenied(probed)) {
    return probed;
  }
  // A dying process may still be listening. Only a live one turns a request down.
  absl::Status answer = ipc::Fetch({ticket.handle.address, Token()}, deadline).status();
  if (absl::IsPermissionDenied(answer)) return allocator::TicketUsedError();
  return absl::IsNotFound(answer) ? allocator::SenderGoneError() : answer;
}

}  // namespace

absl::StatusOr<BlockRef> Allocate(size_t bytes, const Memory& memory) {
  absl::StatusOr<BlockRef> block = BlockTable::Get().Allocate(bytes, memory);
  if (absl::IsResourceExhausted(block.status()) && memory.kind == Memory::Kind::kGpu) {
    // Dropped blocks come back only as their streams catch up.
    if (const auto gpu = cuda::Gpu::Get(memory.gpu); gpu.ok()) {
      SHOAL_CUDA(**gpu, cuCtxSynchronize).IgnoreError();
    }
    EmptyCache();
    block = BlockTable::Get().Allocate(bytes, memory);
  }
  if (block.ok()) return block;
  const std::string where =
      memory.kind == Memory::Kind::kGpu ? absl::StrCat(" on GPU ", memory.gpu) : "";
  return Annotate(absl::StrCat("allocating ", bytes, " bytes of shared memory", where),
                  block.status());
}

BlockRef FindBlock(const void* pointer) {
  BlockTable* table = BlockTable::IfUsed();
  return table == nullptr ? nullptr : table->Find(pointer);
}

absl::StatusOr<std::string> Export(const void* pointer) {
  const absl::StatusOr<Ticket> ticket = BlockTable::Get().Export(pointer);
  if (!ticket.ok()) return Annotate("sending shared memory", ticket.status());
  std::string encoded = allocator::EncodeTicket(*ticket);
  const BlockRef block = ticket->written == cuda::IpcHandle() ? FindBlock(pointer) : nullptr;
  if (block != nullptr && block->gpu != kNoGpu) {  // No event was to be had.
    const absl::Status written = CurrentStream(block->gpu).Record().Synchronize(Deadline::Never());
    if (!written.ok()) {
      Import(encoded, Deadline::Never()).IgnoreError();
      return Annotate("sending shared memory", written);
    }
  }
  return encoded;
}

absl::StatusOr<BlockRef> Import(absl::string_view ticket, Deadline deadline) {
  const absl::StatusOr<Ticket> decoded = allocator::DecodeTicket(ticket);
  if (!decoded.ok()) return Annotate("receiving shared memory", decoded.status());
  absl::StatusOr<BlockRef> block = BlockTable::Get().Import(*decoded, deadline);
  if (block.ok() && (*block)->gpu != kNoGpu) allocator::Segment::ReleaseRetired();
  if (block.ok()) return block;
  return Annotate("receiving shared memory", Explain(block.status(), *decoded, deadline));
}

bool AwaitsImport(absl::string_view ticket) {
  const absl::StatusOr<Ticket> decoded = allocator::DecodeTicket(ticket);
  return decoded.ok() && BlockTable::Get().IsOpen(*decoded);
}

absl::Status AwaitImports(Deadline deadline) {
  BlockTable* table = BlockTable::IfUsed();
  while (table != nullptr && table->HasOpenTickets()) {
    if (deadline.Expired()) return absl::DeadlineExceededError("a ticket has not been imported");
    SHOAL_RETURN_IF_ERROR(CheckInterrupt());
    std::this_thread::sleep_for(kWatchInterval);
  }
  return absl::OkStatus();
}

void RecordStream(const void* pointer, const Stream& stream) {
  BlockTable* table = BlockTable::IfUsed();
  if (table != nullptr && !stream.is_default()) table->RecordStream(pointer, stream);
}

void EmptyCache() {
  if (BlockTable* table = BlockTable::IfUsed()) table->EmptyCache();
  allocator::Segment::ReleaseRetired();
}

AllocatorStats GetAllocatorStats() {
  BlockTable* table = BlockTable::IfUsed();
  return table == nullptr ? AllocatorStats() : table->Stats();
}

}  // namespace shoal
