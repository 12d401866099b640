// An allocation is a memfd. Its device address is a range that is never accessible, and the double
// works on a second mapping. A process that has one open holds a shared lock on the file.

#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "tests/cuda/double.h"

namespace shoal::cuda_double {
namespace {

using cuda::Address;

enum class Origin : uint8_t { kAllocated, kOpened, kPinned };

struct Range {
  Origin origin;
  size_t size;
  std::byte* backing;
  int gpu;
  int fd;
};

struct MemoryName {
  pid_t process;
  int fd;
  int gpu;
  size_t size;
};

std::mutex mutex;
auto* const ranges = new std::map<Address, Range>;

// The range that holds `address`, with `backing` and `size` moved up to it.
std::optional<Range> Find(Address address) {
  const std::lock_guard lock(mutex);
  auto after = ranges->upper_bound(address);
  if (after == ranges->begin()) return std::nullopt;
  auto [start, range] = *--after;
  if (address - start >= range.size) return std::nullopt;
  range.backing += address - start;
  range.size -= address - start;
  return range;
}

Address Map(Origin origin, int fd, size_t size) {
  void* device = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  void* backing = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  const std::lock_guard lock(mutex);
  (*ranges)[cuda::AddressOf(device)] = {origin, size, static_cast<std::byte*>(backing),
                                        CurrentGpu(), fd};
  return cuda::AddressOf(device);
}

// Like the driver's, it waits for the GPU.
int Unmap(Origin origin, Address address) {
  SHOAL_NEEDS_CONTEXT();
  if (const int code = CheckCaptureMode()) return code;
  SynchronizeGpu(CurrentGpu());
  const std::lock_guard lock(mutex);
  const auto entry = ranges->find(address);
  Require(entry != ranges->end() && entry->second.origin == origin, "memory was released wrongly");
  const Range range = entry->second;
  ranges->erase(entry);
  if (origin == Origin::kPinned) return 0;
  Require(origin == Origin::kOpened || flock(range.fd, LOCK_EX | LOCK_NB) == 0,
          "memory was freed while another process had it open");
  munmap(range.backing, range.size);  // The device address is never used again.
  close(range.fd);
  return 0;
}

int Count(Origin origin) {
  const std::lock_guard lock(mutex);
  return static_cast<int>(
      std::ranges::count(*ranges, origin, [](const auto& item) { return item.second.origin; }));
}

size_t BytesInUse() {
  const std::lock_guard lock(mutex);
  size_t bytes = 0;
  for (const auto& [address, range] : *ranges) {
    if (range.origin == Origin::kAllocated && range.gpu == CurrentGpu()) bytes += range.size;
  }
  return bytes;
}

}  // namespace

std::optional<int> GpuOfMemory(const void* address) {
  const std::optional<Range> range = Find(cuda::AddressOf(address));
  return range ? std::optional(range->gpu) : std::nullopt;
}

}  // namespace shoal::cuda_double

namespace shoal::cuda {

namespace fake = cuda_double;
using enum fake::Origin;

int CudaDoubleOpenHandles() { return fake::Count(kOpened); }
int CudaDoubleAllocations() { return fake::Count(kAllocated); }

std::byte* CudaDoubleReach(const void* address, size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::optional<fake::Range> range = fake::Find(AddressOf(address));
  fake::Require(range && bytes <= range->size,
                "the GPU touched memory that is not, or no longer, its own");
  return range->backing;
}

int cuMemAlloc_v2(Address* address, size_t size) {
  SHOAL_NEEDS_CONTEXT();
  if (const int code = fake::CheckCaptureMode()) return code;
  if (size == 0) return fake::kInvalidValue;
  if (size > fake::kGpuBytes - fake::BytesInUse()) return kOutOfMemory;
  const int fd = memfd_create("cuda-double-memory", MFD_CLOEXEC);
  if (ftruncate(fd, static_cast<off_t>(size)) != 0) return kOutOfMemory;
  *address = fake::Map(kAllocated, fd, size);
  const size_t soiled = std::min<size_t>(size, 4096);  // New memory need not be zeros.
  std::memset(CudaDoubleReach(PointerTo(*address), soiled), 0x5a, soiled);
  return 0;
}

int cuMemFree_v2(Address address) { return fake::Unmap(kAllocated, address); }
int cuIpcCloseMemHandle(Address address) { return fake::Unmap(kOpened, address); }
int cuMemHostUnregister(void* data) { return fake::Unmap(kPinned, AddressOf(data)); }

int cuIpcGetMemHandle(IpcHandle* handle, Address address) {
  SHOAL_NEEDS_CONTEXT();
  const std::lock_guard lock(fake::mutex);
  const auto entry = fake::ranges->find(address);  // A handle names a whole allocation.
  if (entry == fake::ranges->end() || entry->second.origin != kAllocated) {
    return fake::kInvalidValue;
  }
  const fake::MemoryName name = {getpid(), entry->second.fd, entry->second.gpu, entry->second.size};
  std::memcpy(handle->data(), &name, sizeof name);
  return 0;
}

int cuIpcOpenMemHandle_v2(Address* address, IpcHandle handle, unsigned flags) {
  constexpr int kPeerAccessUnsupported = 217;
  SHOAL_NEEDS_CONTEXT();
  fake::MemoryName name = {};
  std::memcpy(&name, handle.data(), sizeof name);
  if (name.process == getpid()) return fake::kInvalidContext;
  if (name.gpu != fake::CurrentGpu() &&
      (flags != kIpcLazyPeerAccess || fake::Planted("no_peer_access"))) {
    return kPeerAccessUnsupported;
  }
  const int fd = fake::OpenPeersDescriptor(name.process, name.fd);
  if (fd < 0) return fake::kInvalidHandle;
  fake::Require(flock(fd, LOCK_SH | LOCK_NB) == 0, "a handle was opened while it was being freed");
  *address = fake::Map(kOpened, fd, name.size);
  return 0;
}

int cuMemHostRegister_v2(void* data, size_t size, unsigned /*flags*/) {
  SHOAL_NEEDS_CONTEXT();
  if (fake::Find(AddressOf(data))) return fake::kInvalidValue;
  const std::lock_guard lock(fake::mutex);
  (*fake::ranges)[AddressOf(data)] = {kPinned, size, static_cast<std::byte*>(data), -1, -1};
  return 0;
}

int cuMemHostGetDevicePointer_v2(Address* address, void* data, unsigned /*flags*/) {
  SHOAL_NEEDS_CONTEXT();
  const std::optional<fake::Range> range = fake::Find(AddressOf(data));
  *address = AddressOf(data);
  return range && range->origin == kPinned ? 0 : fake::kInvalidValue;
}

int cuMemsetD8Async(Address address, unsigned char value, size_t bytes, CUstream_st* stream) {
  SHOAL_NEEDS_CONTEXT();
  fake::Enqueue(stream,
                [=] { std::memset(CudaDoubleReach(PointerTo(address), bytes), value, bytes); });
  return 0;
}

// Pageable memory is read before the call returns, and is written before it returns.
int cuMemcpyAsync(Address to, Address from, size_t bytes, CUstream_st* stream) {
  SHOAL_NEEDS_CONTEXT();
  const bool to_pageable = !fake::Find(to);
  std::vector<std::byte> staged;
  if (!fake::Find(from)) staged.assign(PointerTo(from), PointerTo(from) + bytes);
  if (to_pageable && fake::StateOf(stream).capture != 0) return fake::SynchronizeStream(stream);
  fake::Enqueue(stream, [=, staged = std::move(staged)] {
    std::memmove(to_pageable ? PointerTo(to) : CudaDoubleReach(PointerTo(to), bytes),
                 staged.empty() ? CudaDoubleReach(PointerTo(from), bytes) : staged.data(), bytes);
  });
  return to_pageable ? fake::SynchronizeStream(stream) : 0;
}

}  // namespace shoal::cuda
