#ifndef SHOAL_ALLOCATOR_CUDA_MEMORY_H_
#define SHOAL_ALLOCATOR_CUDA_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "cuda/gpu.h"

namespace shoal::allocator {

// Owns what CUDA holds for a segment. Destroying it may wait for all of the GPU's work.
class CudaMemory {
 public:
  using Made = absl::StatusOr<std::unique_ptr<CudaMemory>>;

  // Device memory, and the handle by which other processes open it.
  static Made Allocate(const cuda::Gpu& gpu, size_t size, cuda::IpcHandle& handle);

  // Another process's device memory, for use by `gpu`, which need not be the one that it is on.
  static Made Open(const cuda::Gpu& gpu, const cuda::IpcHandle& handle);

  // Host memory, which must stay mapped for longer than the result lives.
  static Made Pin(const cuda::Gpu& gpu, std::byte* data, size_t size);

  CudaMemory(const CudaMemory&) = delete;
  CudaMemory& operator=(const CudaMemory&) = delete;
  ~CudaMemory();

  const cuda::Gpu& gpu() const { return gpu_; }
  std::byte* data() const { return data_; }
  bool on_gpu() const { return origin_ != Origin::kPinned; }

 private:
  enum class Origin : uint8_t { kAllocated, kOpened, kPinned };

  CudaMemory(const cuda::Gpu& gpu, std::byte* data, Origin origin)
      : gpu_(gpu), data_(data), origin_(origin) {}

  const cuda::Gpu& gpu_;
  std::byte* const data_;
  const Origin origin_;
};

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_CUDA_MEMORY_H_
