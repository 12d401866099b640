// Keeps the thread's floating-point mode out of the results. Programs do change it:
// torch.set_flush_denormal does, and so does loading a library built with -ffast-math.

#ifndef SHOAL_COLLECTIVES_REDUCE_FLOAT_MODE_H_
#define SHOAL_COLLECTIVES_REDUCE_FLOAT_MODE_H_

#include <cstdint>

#include "collectives/reduce/reduce.h"

namespace shoal::reduce_internal {

// The standard mode rounds to nearest even, keeps denormals, and traps on nothing. The memory
// clobbers hold a kernel's loads and stores, and so its arithmetic, between two changes of mode.
#if defined(__x86_64__)

using FloatMode = uint32_t;  // MXCSR.
inline constexpr FloatMode kStandardMode = 0x1f80;
inline constexpr FloatMode kStickyFlags = 0x3f;

inline FloatMode ReadFloatMode() { return __builtin_ia32_stmxcsr(); }
inline void WriteFloatMode(FloatMode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }

#elif defined(__aarch64__)

using FloatMode = uint64_t;  // FPCR.
inline constexpr FloatMode kStandardMode = 0;
inline constexpr FloatMode kStickyFlags = 0;

inline FloatMode ReadFloatMode() {
  FloatMode mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void WriteFloatMode(FloatMode mode) {
  asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "Shoal supports x86-64 and AArch64."
#endif

[[gnu::noinline, gnu::cold]] inline void SwitchModeAndRun(ReduceKernel kernel,
                                                          const ReduceArgs& args) {
  const FloatMode callers = ReadFloatMode();
  WriteFloatMode(kStandardMode);
  kernel(args);
  WriteFloatMode(callers);
}

// `kKernel`, run in the standard mode. Writing the register is slow, and seldom needed.
template <ReduceKernel kKernel>
void InStandardMode(const ReduceArgs& args) {
  if ((ReadFloatMode() & ~kStickyFlags) == kStandardMode) [[likely]] {
    kKernel(args);
  } else {
    SwitchModeAndRun(kKernel, args);
  }
}

}  // namespace shoal::reduce_internal

#endif  // SHOAL_COLLECTIVES_REDUCE_FLOAT_MODE_H_
