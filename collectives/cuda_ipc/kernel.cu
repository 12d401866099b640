// kernel.h on CUDA's threads.

#include <cuda_fp16.h>

#include "collectives/cuda_ipc/kernel.h"

namespace shoal::cuda_ipc {

struct CudaThread {
  static __device__ int block() { return blockIdx.x; }
  static __device__ int blocks() { return gridDim.x; }
  static __device__ int index() { return threadIdx.x; }
  static __device__ int count() { return blockDim.x; }
  static __device__ bool Any(bool value) { return __syncthreads_or(value) != 0; }

  static __device__ uint64_t Now() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
  }

  static __device__ uint64_t Acquire(uint64_t& word) {
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
    return value;
  }

  static __device__ void Release(uint64_t& word, uint64_t value) {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(&word), "l"(value) : "memory");
  }

  static __device__ float FromHalf(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  static __device__ uint16_t ToHalf(float value) {
    return __half_as_ushort(__float2half_rn(value));
  }
};

extern "C" __global__ void __launch_bounds__(kThreadsPerBlock)
    shoal_cuda_ipc(const __grid_constant__ Arguments arguments) {
  CudaThread thread;
  Kernel<CudaThread>(arguments, thread).Run();
}

}  // namespace shoal::cuda_ipc
