#include "stream/copy.h"

#include <cstring>

#include "base/status.h"
#include "cuda/gpu.h"

namespace shoal {

absl::Status Copy(void* destination, const void* source, size_t bytes, const Stream& stream) {
  if (bytes == 0) return absl::OkStatus();
  if (stream.gpu() == kNoGpu) {
    return stream.Enqueue([=] {
      std::memcpy(destination, source, bytes);
      return absl::OkStatus();
    });
  }
  SHOAL_ASSIGN_OR_RETURN(const cuda::Gpu* gpu, cuda::Gpu::Get(stream.gpu()));
  return SHOAL_CUDA(*gpu, cuMemcpyAsync, cuda::AddressOf(destination), cuda::AddressOf(source),
                    bytes, stream.cuda_handle());
}

}  // namespace shoal
