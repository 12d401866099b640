#include "allocator/cuda_memory.h"

#include "base/status.h"

namespace shoal::allocator {

CudaMemory::Made CudaMemory::Allocate(const cuda::Gpu& gpu, size_t size, cuda::IpcHandle& handle) {
  // CUDA cuts smaller allocations from blocks of this size, and a handle shares the whole block.
  // Rounding past the end also keeps two segments' free ranges from touching.
  constexpr size_t kGranule = 2 << 20;
  cuda::Address address = 0;
  SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(gpu, cuMemAlloc_v2, &address, (size / kGranule + 1) * kGranule));
  std::unique_ptr<CudaMemory> memory(
      new CudaMemory(gpu, cuda::PointerTo(address), Origin::kAllocated));
  SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(gpu, cuIpcGetMemHandle, &handle, address));
  return memory;
}

CudaMemory::Made CudaMemory::Open(const cuda::Gpu& gpu, const cuda::IpcHandle& handle) {
  cuda::Address address = 0;
  SHOAL_RETURN_IF_ERROR(
      SHOAL_CUDA(gpu, cuIpcOpenMemHandle_v2, &address, handle, cuda::kIpcLazyPeerAccess));
  return std::unique_ptr<CudaMemory>(
      new CudaMemory(gpu, cuda::PointerTo(address), Origin::kOpened));
}

CudaMemory::Made CudaMemory::Pin(const cuda::Gpu& gpu, std::byte* data, size_t size) {
  SHOAL_RETURN_IF_ERROR(SHOAL_CUDA(gpu, cuMemHostRegister_v2, data, size,
                                   cuda::kRegisterPortable | cuda::kRegisterDeviceMap));
  return std::unique_ptr<CudaMemory>(new CudaMemory(gpu, data, Origin::kPinned));
}

CudaMemory::~CudaMemory() {
  switch (origin_) {
    case Origin::kAllocated:
      SHOAL_CUDA(gpu_, cuMemFree_v2, cuda::AddressOf(data_)).IgnoreError();
      break;
    case Origin::kOpened:
      SHOAL_CUDA(gpu_, cuIpcCloseMemHandle, cuda::AddressOf(data_)).IgnoreError();
      break;
    case Origin::kPinned:
      SHOAL_CUDA(gpu_, cuMemHostUnregister, data_).IgnoreError();
      break;
  }
}

}  // namespace shoal::allocator
