#ifndef SHOAL_COLLECTIVES_CUDA_IPC_IMAGE_H_
#define SHOAL_COLLECTIVES_CUDA_IPC_IMAGE_H_

namespace shoal::cuda_ipc {

// kernel.cu as a fat binary, or null if the build found no CUDA toolkit.
const void* Image();

}  // namespace shoal::cuda_ipc

#endif  // SHOAL_COLLECTIVES_CUDA_IPC_IMAGE_H_
