// The structures that the CUDA runtime fills in, as far as the double does. declarations_test.cc
// compares them with NVIDIA's headers.

#ifndef SHOAL_TESTS_CUDA_DOUBLE_RUNTIME_H_
#define SHOAL_TESTS_CUDA_DOUBLE_RUNTIME_H_

#include <array>
#include <cstddef>

#include "cuda/driver.h"

namespace shoal::cuda_double {

struct DeviceProperties {
  std::array<char, 256> name;
  cuda::Uuid uuid;
  std::array<char, 12> unused_1;
  size_t memory;
  std::array<int, 3> unused_2;
  int warp_size;
  size_t unused_3;
  int threads_per_block;
  std::array<int, 6> unused_4;
  size_t unused_5;
  int major;
  int minor;
  std::array<size_t, 2> unused_6;
  int multiprocessors;
};

struct PointerAttributes {
  int type;
  int device;
  const void* on_device;
  const void* on_host;
};

}  // namespace shoal::cuda_double

#endif  // SHOAL_TESTS_CUDA_DOUBLE_RUNTIME_H_
