#include "allocator/segment.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "base/fork.h"
#include "base/status.h"

namespace shoal::allocator {
namespace {

// The first bytes of a segment. All but `retired` are written before any peer can see it.
struct alignas(64) Label {
  Token id;
  uint64_t size;
  uint64_t on_gpu;
  cuda::Uuid gpu;
  cuda::IpcHandle handle;
  std::atomic<uint64_t> retired;
};

Label& LabelOf(const ipc::SharedMemory& memory) { return *reinterpret_cast<Label*>(memory.data()); }

// Room for each of the smallest blocks to be held by a few processes, or one by very many.
size_t LedgerCapacity(size_t size) { return std::clamp<size_t>(size / 32, 1 << 18, 1 << 20); }

size_t DataOffset(size_t size) {
  const size_t used = sizeof(Label) + Ledger::Footprint(LedgerCapacity(size));
  return (used + PageSize() - 1) / PageSize() * PageSize();
}

struct Retired {
  std::mutex mutex;
  std::vector<std::unique_ptr<Segment>> segments;

  void Add(std::unique_ptr<Segment> segment) {
    const std::lock_guard lock(mutex);
    segments.push_back(std::move(segment));
  }
};

}  // namespace

size_t PageSize() { return getpagesize(); }

Segment::Segment(std::shared_ptr<ipc::SharedMemory> memory, size_t size)
    : memory_(std::move(memory)),
      size_(size),
      ledger_(*memory_, sizeof(Label), LedgerCapacity(size)) {}

std::shared_ptr<Segment> Segment::Make(std::shared_ptr<ipc::SharedMemory> memory, size_t size) {
  return {new Segment(std::move(memory), size), [](Segment* dropped) {
            std::unique_ptr<Segment> segment(dropped);
            if (segment->cuda_ == nullptr || segment->cuda_->gpu().inherited()) return;
            if (segment->ledger_.owned()) LabelOf(*segment->memory_).retired.store(1);
            PerProcess<Retired>().Add(std::move(segment));
          }};
}

absl::StatusOr<std::shared_ptr<Segment>> Segment::Create(size_t size, const Memory& kind) {
  const bool on_gpu = kind.kind == Memory::Kind::kGpu;
  SHOAL_ASSIGN_OR_RETURN(
      const std::shared_ptr<ipc::SharedMemory> memory,
      ipc::SharedMemory::Create("shoal-tensors", DataOffset(size) + (on_gpu ? 0 : size)));
  SHOAL_RETURN_IF_ERROR(memory->Reserve(0, PageSize()));
  Label& label = *new (memory->data()) Label{memory->id(), size, on_gpu};
  std::shared_ptr<Segment> segment = Make(memory, size);
  SHOAL_RETURN_IF_ERROR(segment->ledger_.TakeOwnership());
  segment->data_ = memory->data() + DataOffset(size);
  if (kind.kind == Memory::Kind::kHost) return segment;

  SHOAL_ASSIGN_OR_RETURN(const cuda::Gpu* gpu, cuda::Gpu::Get(kind.gpu));
  label.gpu = gpu->uuid();
  if (!on_gpu) SHOAL_RETURN_IF_ERROR(segment->Commit(segment->data_, size));
  SHOAL_ASSIGN_OR_RETURN(segment->cuda_, on_gpu ? CudaMemory::Allocate(*gpu, size, label.handle)
                                                : CudaMemory::Pin(*gpu, segment->data_, size));
  segment->data_ = segment->cuda_->data();
  return segment;
}

absl::StatusOr<std::shared_ptr<Segment>> Segment::Open(std::shared_ptr<ipc::SharedMemory> memory,
                                                       int user) {
  const auto another = [] {
    return absl::InvalidArgumentError("a peer sent memory that is not the segment it named");
  };
  if (memory->size() < sizeof(Label)) return another();
  const Label& label = LabelOf(*memory);
  const uint64_t size = label.size;
  const bool on_gpu = label.on_gpu != 0;
  const uint64_t host_bytes = on_gpu ? 0 : size;
  if (label.id != memory->id() || host_bytes > memory->size() ||
      memory->size() - host_bytes != DataOffset(size)) {
    return another();
  }
  std::shared_ptr<Segment> segment = Make(std::move(memory), size);
  segment->data_ = segment->memory_->data() + DataOffset(size);
  if (!on_gpu) return segment;

  // The lock first: an owner that retires the segment marks it, and then looks for guests.
  SHOAL_RETURN_IF_ERROR(segment->ledger_.BecomeHolder());
  if (label.retired.load() != 0) return TicketUsedError();
  if (!segment->ledger_.OwnerPresent()) return OwnerGoneError();
  SHOAL_ASSIGN_OR_RETURN(const cuda::Gpu* gpu,
                         user == kNoGpu ? cuda::Gpu::Find(label.gpu) : cuda::Gpu::Get(user));
  SHOAL_ASSIGN_OR_RETURN(segment->cuda_, CudaMemory::Open(*gpu, label.handle));
  segment->data_ = segment->cuda_->data();
  return segment;
}

void Segment::ReleaseRetired() {
  auto& retired = PerProcess<Retired>();
  std::vector<std::unique_ptr<Segment>> segments;
  {
    const std::lock_guard lock(retired.mutex);
    segments.swap(retired.segments);
  }
  for (std::unique_ptr<Segment>& segment : segments) {
    if (segment->gpu() != kNoGpu && segment->ledger_.owned() && segment->ledger_.HasGuests()) {
      retired.Add(std::move(segment));
    }
  }
}

int Segment::gpu() const { return cuda_ && cuda_->on_gpu() ? cuda_->gpu().index() : kNoGpu; }

bool Segment::Abandoned() const {
  return LabelOf(*memory_).retired.load() != 0 || !ledger_.OwnerPresent();
}

absl::Status Segment::Commit(std::byte* start, size_t bytes) const {
  return cuda_ ? absl::OkStatus() : memory_->Reserve(start - memory_->data(), bytes);
}

void Segment::Decommit(std::byte* start, size_t bytes) const {
  // Where a sandbox refuses this, the pages stay until they are reused or the segment goes.
  if (!cuda_) madvise(start, bytes, MADV_REMOVE);
}

absl::StatusOr<ipc::FdHandle> Segment::Handle() {
  if (offer_ == nullptr) {
    SHOAL_ASSIGN_OR_RETURN(offer_, ipc::FdExport::Create(memory_->fd()));
  }
  return offer_->handle();
}

void Segment::Inherit() {
  ledger_.ForgetHolderId();
  offer_.reset();
}

absl::Status OwnerGoneError() {
  return absl::FailedPreconditionError(
      "the process that allocated it has ended, and GPU memory can't outlive that one");
}

}  // namespace shoal::allocator
