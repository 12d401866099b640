#ifndef SHOAL_BASE_GPU_INDEX_H_
#define SHOAL_BASE_GPU_INDEX_H_

namespace shoal {

// A GPU is named by CUDA's index for it in this process. This stands for the host.
inline constexpr int kNoGpu = -1;

}  // namespace shoal

#endif  // SHOAL_BASE_GPU_INDEX_H_
