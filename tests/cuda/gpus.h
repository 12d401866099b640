// The GPUs of a test: the double's, or real ones if TEST_ON_GPU is set. CUDA does not survive a
// fork, so only a test's child processes may use it.

#ifndef SHOAL_TESTS_CUDA_GPUS_H_
#define SHOAL_TESTS_CUDA_GPUS_H_

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "allocator/allocator.h"
#include "cuda/gpu.h"
#include "stream/copy.h"
#include "tests/cc/gate.h"

namespace shoal::testing {

inline const bool kOnDouble = [] {
  if (std::getenv("TEST_ON_GPU") != nullptr) return false;
  for (const char* library : {"tests/cuda/libcuda.so.1", "tests/cuda/libnccl.so.2"}) {
    if (dlopen(library, RTLD_NOW | RTLD_GLOBAL) != nullptr) continue;
    std::puts(dlerror());
    std::abort();
  }
  return true;
}();

inline int CountGpus() {
  const pid_t child = fork();
  if (child == 0) _exit(cuda::Gpu::Count().value_or(0));
  int status = 0;
  waitpid(child, &status, 0);
  return WEXITSTATUS(status);
}

// Checks one of the double's counters, which real GPUs do not have.
inline void ExpectOfDouble(const char* counter, int expected) {
  if (!kOnDouble) return;
  EXPECT_EQ(reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, counter))(), expected) << counter;
}

inline void Finish(const Stream& stream) { EXPECT_OK(stream.Record().Synchronize(Patiently())); }

// These two run on the current stream, and wait for it.
template <typename T>
BlockRef Upload(const std::vector<T>& values, int gpu) {
  BlockRef block = Allocate(values.size() * sizeof(T), Memory::OnGpu(gpu)).value();
  EXPECT_OK(Copy(block->data, values.data(), block->size, CurrentStream(gpu)));
  Finish(CurrentStream(gpu));
  return block;
}

template <typename T>
std::vector<T> Download(const BlockRef& block) {
  std::vector<T> values(block->size / sizeof(T));
  EXPECT_OK(Copy(values.data(), block->data, block->size, CurrentStream(block->gpu)));
  Finish(CurrentStream(block->gpu));
  return values;
}

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CUDA_GPUS_H_
