// Torch's CUDA streams as Shoal's. They are reached through c10's interface for any device, so one
// build serves with and without torch's CUDA libraries.

#ifndef SHOAL_BACKEND_TORCH_CUDA_STREAMS_H_
#define SHOAL_BACKEND_TORCH_CUDA_STREAMS_H_

#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

#include "stream/stream.h"

namespace shoal::torch_adapter {

inline c10::impl::VirtualGuardImpl TorchCuda() { return c10::impl::VirtualGuardImpl(c10::kCUDA); }

inline c10::Device DeviceOf(int gpu) {
  return gpu == kNoGpu ? c10::Device(c10::kCPU)
                       : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu));
}

inline Stream FromTorch(const c10::Stream& stream) {
  return Stream::FromCuda(stream.device_index(), static_cast<CUstream_st*>(stream.native_handle()));
}

inline Stream CurrentTorchStream(c10::Device device) {
  return FromTorch(TorchCuda().getStream(device));
}

// For a scope, makes torch's current stream on a GPU Shoal's too. Does nothing for the CPU.
class [[nodiscard]] FollowTorchStream {
 public:
  explicit FollowTorchStream(c10::Device device) {
    if (device.is_cuda()) guard_.emplace(CurrentTorchStream(device));
  }

 private:
  std::optional<StreamGuard> guard_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_CUDA_STREAMS_H_
