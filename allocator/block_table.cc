#include "allocator/block_table.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <iterator>
#include <thread>
#include <utility>

#include "base/fork.h"
#include "base/status.h"
#include "base/thread.h"
#include "cuda/gpu.h"
#include "ipc/shared_memory.h"

namespace shoal::allocator {
namespace {

// How long memory that a peer or a stream has let go of may wait, in a process that makes no calls.
constexpr Duration kTendingInterval = std::chrono::milliseconds(100);

bool BeingCaptured(const Stream& stream) {
  if (stream.cuda_handle() == nullptr) return false;
  const absl::StatusOr<const cuda::Gpu*> gpu = cuda::Gpu::Get(stream.gpu());
  int capturing = 0;
  return gpu.ok() &&
         SHOAL_CUDA(**gpu, cuStreamIsCapturing, stream.cuda_handle(), &capturing).ok() &&
         capturing != 0;
}

}  // namespace

constinit std::atomic<BlockTable*> BlockTable::instance_{nullptr};

BlockTable& BlockTable::Get() {
  // Unlike a guarded static, pthread_once survives a fork by another thread.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    if (IfUsed() != nullptr) return;
    // Registers its fork handlers first, so that its lock nests inside this table's, and so that
    // stamps are stale by the time that AfterForkInChild runs.
    [[maybe_unused]] const ProcessStamp stamp;
    static BlockTable* table = nullptr;
    table = new BlockTable;
    pthread_atfork([] { table->BeforeFork(); }, [] { table->AfterForkInParent(); },
                   [] {
                     instance_.store(table, std::memory_order_release);
                     table->AfterForkInChild();
                   });
    instance_.store(table, std::memory_order_release);
  });
  return *IfUsed();
}

absl::StatusOr<BlockRef> BlockTable::Allocate(size_t bytes, const Memory& memory) {
  auto entry = std::make_unique<Entry>();
  std::unique_lock lock(mutex_);
  ReleaseDrained();
  entry->heap = &heaps_.try_emplace(memory, memory).first->second;
  SHOAL_ASSIGN_OR_RETURN(Heap::Piece piece, entry->heap->Allocate(bytes, lock));
  entry->data = piece.start;
  entry->size = bytes;
  entry->segment = std::move(piece.segment);
  return Publish(std::move(entry));
}

BlockRef BlockTable::Publish(std::unique_ptr<Entry> entry) {
  entry->gpu = entry->segment->gpu();
  if (entry->gpu != kNoGpu) entry->Record(CurrentStream(entry->gpu));
  // This may displace an entry whose last holder is on its way into Drop.
  held_[entry->data] = entry.get();
  std::shared_ptr<Entry> block(entry.release(),
                               [this](Entry* dropped) { Drop(std::unique_ptr<Entry>(dropped)); });
  block->self = block;
  return block;
}

BlockTable::Entry* BlockTable::Lookup(const void* pointer) const {
  const auto* address = static_cast<const std::byte*>(pointer);
  const auto after = held_.upper_bound(address);
  if (after == held_.begin()) return nullptr;
  Entry* entry = std::prev(after)->second;
  return address < entry->data + std::max<size_t>(entry->size, 1) ? entry : nullptr;
}

BlockRef BlockTable::Find(const void* pointer) {
  const std::lock_guard lock(mutex_);
  const Entry* entry = Lookup(pointer);
  return entry == nullptr ? nullptr : entry->self.lock();
}

// Looking at an event that was recorded in a capture would ruin the graph, so such a stream gets
// its event when the capture has ended.
bool BlockTable::Entry::Drained() {
  std::erase_if(streams, [&](const Stream& stream) {
    if (BeingCaptured(stream)) return false;
    Event event = stream.Record();
    if (BeingCaptured(stream)) return false;  // Another thread has just begun one.
    events.push_back(std::move(event));
    return true;
  });
  std::erase_if(events, [](const Event& event) { return event.Query(); });
  return streams.empty() && events.empty();
}

void BlockTable::Drop(std::unique_ptr<Entry> entry) {
  const std::lock_guard lock(mutex_);
  if (Lookup(entry->data) == entry.get()) held_.erase(entry->data);
  if (entry->imported || entry->passed_on || !entry->streams.empty()) StartTending();
  if (entry->Drained()) return Release(std::move(entry));
  draining_.push_back(std::move(entry));
}

void BlockTable::Release(std::unique_ptr<Entry> entry) {
  if (entry->kept_for_good) {
    kept_.push_back(std::move(entry));
  } else if (entry->imported) {
    imported_bytes_ -= entry->size;
    if (entry->record) entry->segment->ledger().Release(*entry->record, entry->passed_on);
  } else {
    entry->heap->Free({std::move(entry->segment), entry->data}, entry->size, entry->passed_on);
  }
}

void BlockTable::ReleaseDrained() {
  for (std::unique_ptr<Entry>& entry : draining_) {
    if (entry->Drained()) Release(std::move(entry));
  }
  std::erase(draining_, nullptr);
}

void BlockTable::RecordStream(const void* pointer, const Stream& stream) {
  const std::lock_guard lock(mutex_);
  if (Entry* entry = Lookup(pointer)) entry->Record(stream);
}

absl::StatusOr<Ticket> BlockTable::Export(const void* pointer) {
  const std::lock_guard lock(mutex_);
  Entry* entry = Lookup(pointer);
  if (entry == nullptr) return absl::InvalidArgumentError("the memory is not Shoal's");
  SHOAL_ASSIGN_OR_RETURN(const ipc::FdHandle handle, entry->segment->Handle());
  SHOAL_ASSIGN_OR_RETURN(const Ledger::Claim claim,
                         entry->segment->ledger().Issue(entry->extent()));
  entry->passed_on = true;
  ++exports_;
  StartTending();
  Ticket ticket = {entry->segment->id(), handle, claim};
  if (entry->gpu == kNoGpu) return ticket;

  const Stream stream = CurrentStream(entry->gpu);
  entry->Record(stream);
  const absl::StatusOr<cuda::IpcHandle> written = handoffs_.Record(stream, entry->segment, claim);
  if (written.ok()) {
    ticket.written = *written;
    return ticket;
  }
  Ledger& ledger = entry->segment->ledger();
  if (const auto record = ledger.Redeem(claim); record.ok()) ledger.Release(*record, false);
  return written.status();
}

absl::StatusOr<BlockRef> BlockTable::Import(const Ticket& ticket, Deadline deadline) {
  SHOAL_ASSIGN_OR_RETURN(std::shared_ptr<Segment> segment,
                         Attach(ticket.segment, ticket.handle, deadline));
  const Ledger::Extent extent = ticket.claim.extent;
  if (!segment->Contains(extent.offset, extent.size)) {
    return absl::InvalidArgumentError("the ticket is damaged");
  }
  std::byte* const data = segment->data() + extent.offset;

  const std::lock_guard lock(mutex_);
  const int gpu = segment->gpu();
  if (gpu != kNoGpu && segment->ledger().IsOpen(ticket.claim)) {
    if (segment->Abandoned()) return OwnerGoneError();
    SHOAL_RETURN_IF_ERROR(handoffs_.Wait(CurrentStream(gpu), ticket.written));
  }
  SHOAL_ASSIGN_OR_RETURN(const uint32_t record, segment->ledger().Redeem(ticket.claim));
  ++imports_;
  if (Entry* known = Lookup(data)) {
    if (BlockRef block = known->self.lock()) {
      if (gpu != kNoGpu) known->Record(CurrentStream(gpu));
      segment->ledger().Release(record, /*passed_on=*/false);
      return block;
    }
  }
  auto entry = std::make_unique<Entry>();
  entry->data = data;
  entry->size = extent.size;
  entry->segment = std::move(segment);
  entry->imported = true;
  entry->record = record;
  imported_bytes_ += extent.size;
  return Publish(std::move(entry));
}

bool BlockTable::IsOpen(const Ticket& ticket) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Segment> segment = FindSegment(ticket.segment);
  return segment != nullptr && segment->ledger().IsOpen(ticket.claim);
}

bool BlockTable::HasOpenTickets() {
  const std::lock_guard lock(mutex_);
  return attachments_.HasOpenTickets() ||
         std::ranges::any_of(heaps_, [](const auto& item) { return item.second.HasOpenTickets(); });
}

std::optional<BlockTable::Location> BlockTable::Locate(const void* pointer, size_t bytes) {
  const auto* address = static_cast<const std::byte*>(pointer);
  const std::lock_guard lock(mutex_);
  const Entry* entry = Lookup(address);
  if (entry == nullptr || bytes > entry->size - (address - entry->data)) return std::nullopt;
  const absl::StatusOr<ipc::FdHandle> handle = entry->segment->Handle();
  if (!handle.ok()) return std::nullopt;
  return Location{entry->segment->id(), *handle,
                  static_cast<uint64_t>(address - entry->segment->data())};
}

std::shared_ptr<Segment> BlockTable::FindSegment(const Token& id) {
  std::shared_ptr<Segment> segment = attachments_.Find(id);
  for (const auto& [memory, heap] : heaps_) {
    if (segment == nullptr) segment = heap.Find(id);
  }
  return segment;
}

absl::StatusOr<std::shared_ptr<Segment>> BlockTable::Attach(const Token& id,
                                                            const ipc::FdHandle& handle,
                                                            Deadline deadline) {
  {
    const std::lock_guard lock(mutex_);
    if (std::shared_ptr<Segment> segment = FindSegment(id)) return segment;
    attachments_.Prune(/*spare_recent=*/false);
    SHOAL_RETURN_IF_ERROR(attachments_.CheckRoom());
  }
  SHOAL_ASSIGN_OR_RETURN(std::shared_ptr<ipc::SharedMemory> memory,
                         ipc::SharedMemory::Attach(id, handle, deadline));
  SHOAL_ASSIGN_OR_RETURN(const std::shared_ptr<Segment> segment, Segment::Open(std::move(memory)));
  const std::lock_guard lock(mutex_);
  attachments_.Add(segment);  // Another thread may have been first.
  StartTending();
  return attachments_.Find(id);
}

void BlockTable::EmptyCache() {
  const std::lock_guard lock(mutex_);
  ReleaseDrained();
  for (auto& [memory, heap] : heaps_) heap.EmptyCache();
  attachments_.Clear();
}

AllocatorStats BlockTable::Stats() {
  const std::lock_guard lock(mutex_);
  ReleaseDrained();
  AllocatorStats stats;
  for (auto& [memory, heap] : heaps_) {
    heap.Reclaim();
    heap.AddTo(stats);
  }
  stats.imported_bytes = imported_bytes_;
  stats.imported_segments = attachments_.size();
  stats.exports = exports_;
  stats.imports = imports_;
  return stats;
}

void BlockTable::StartTending() {
  if (tending_) return;
  // Without the thread, later calls do the same work. The next one tries again to start it.
  absl::StatusOr<std::thread> thread = StartThread("shoal-allocator", [this] { Tend(); });
  if (!thread.ok()) return;
  thread->detach();
  tending_ = true;
}

void BlockTable::Tend() {
  for (Duration pause = kTendingInterval;;) {
    std::this_thread::sleep_for(pause);
    const std::lock_guard lock(mutex_);
    const Clock::time_point start = Clock::now();
    ReleaseDrained();
    for (auto& [memory, heap] : heaps_) heap.SweepLedgers();
    attachments_.Prune(/*spare_recent=*/true);
    // Very many blocks make the rounds rarer, and not the program slower.
    pause =
        std::clamp<Duration>((Clock::now() - start) * 100, kTendingInterval, 10 * kTendingInterval);
  }
}

}  // namespace shoal::allocator
