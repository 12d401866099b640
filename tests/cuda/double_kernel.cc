#include <cstring>
#include <string_view>

#include "tests/cuda/cpu_kernel.h"
#include "tests/cuda/double.h"

struct CUmod_st {};
struct CUfunc_st {};

namespace shoal::cuda {
namespace {

namespace fake = cuda_double;

template <typename T>
void Reach(T*& pointer, size_t bytes) {
  pointer = reinterpret_cast<T*>(CudaDoubleReach(pointer, bytes));
}

void Run(cuda_ipc::Arguments arguments, int blocks) {
  const bool gathers = arguments.algorithm == cuda_ipc::Algorithm::kGather;
  Reach(arguments.report, sizeof *arguments.report);
  Reach(arguments.input, arguments.bytes);
  for (int rank = 0; rank < arguments.size; ++rank) {
    Reach(arguments.ranks[rank], sizeof(cuda_ipc::RankMemory));
    if (gathers || rank == 0) Reach(arguments.outputs[rank], arguments.bytes);
  }
  // The kernel takes any number of threads, and blocks in any order that all ranks share.
  for (int block = 0; block < blocks; ++block) testing::CpuBlock(block, blocks, 2).Run(arguments);
  if (fake::Planted("wrong_values")) ++*arguments.outputs[0];
}

}  // namespace

int cuModuleLoadData(CUmod_st** module, const void* image) {
  constexpr uint32_t kFatBinary = 0xba55ed50;
  SHOAL_NEEDS_CONTEXT();
  if (std::memcmp(image, &kFatBinary, sizeof kFatBinary) != 0) return fake::kInvalidValue;
  *module = new CUmod_st;
  return 0;
}

int cuModuleUnload(CUmod_st* module) {
  SHOAL_NEEDS_CONTEXT();
  delete module;
  return 0;
}

int cuModuleGetFunction(CUfunc_st** function, CUmod_st* /*module*/, const char* name) {
  static CUfunc_st kernel;
  SHOAL_NEEDS_CONTEXT();
  *function = &kernel;
  return std::string_view(name) == "shoal_cuda_ipc" ? 0 : fake::kInvalidValue;
}

int cuLaunchKernel(CUfunc_st* /*function*/, unsigned blocks, unsigned /*y*/, unsigned /*z*/,
                   unsigned threads, unsigned /*y*/, unsigned /*z*/, unsigned /*shared_bytes*/,
                   CUstream_st* stream, void** parameters, void** /*extra*/) {
  SHOAL_NEEDS_CONTEXT();
  if (blocks == 0 || threads == 0 || threads > 1024) return fake::kInvalidValue;
  fake::Enqueue(stream, [arguments = *static_cast<cuda_ipc::Arguments*>(parameters[0]), blocks] {
    Run(arguments, static_cast<int>(blocks));
  });
  return 0;
}

}  // namespace shoal::cuda
