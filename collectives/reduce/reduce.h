// Element-wise reduction of several arrays, vectorised for the CPU that the program runs on.
//
// Sources are combined in the order given. 8-bit and 16-bit floats are accumulated in float32 and
// rounded once, to nearest even. An element's result depends on its operands alone: not on its
// position, the count, the alignment, the vector width or the thread's floating-point mode.
//
//   floats    Every NaN result is the positive quiet NaN. MIN and MAX put -0 below +0. AVG divides
//             the sum. PREMUL_SUM rounds each factor and each product to the accumulator's type.
//             Overflow is as in torch's conversions: float8_e4m3fn saturates, the fnuz types
//             give NaN, and the rest give infinity.
//   complex   SUM, AVG, PRODUCT and PREMUL_SUM.
//   integers  SUM and PRODUCT wrap. AVG is the exact mean, truncated toward zero. No PREMUL_SUM.
//   bool      SUM, MAX and BOR are "or"; PRODUCT, MIN and BAND are "and"; BXOR is "xor".

#ifndef SHOAL_COLLECTIVES_REDUCE_REDUCE_H_
#define SHOAL_COLLECTIVES_REDUCE_REDUCE_H_

#include <cstddef>

#include "collectives/dtype.h"
#include "collectives/reduction.h"

namespace shoal {

struct ReduceArgs {
  const std::byte* const* sources;  // One for each rank, at any alignment.
  const double* factors;            // One for each source. Read only by kPremulSum.
  size_t source_count;              // At least 1.
  size_t count;                     // Elements in each source.

  // Each element is stored once, with its final value, after all of its operands have been read.
  // So either destination may be the very same memory as a source.
  std::byte* destination;
  std::byte* second_destination = nullptr;  // Gets the same values, unless null.
};

// Thread-safe. Allocates nothing, and makes no system call.
using ReduceKernel = void (*)(const ReduceArgs&);

// The kernel for this CPU, or null where the pair means nothing (BAND of floats, MAX of complex).
ReduceKernel FindReduceKernel(DType dtype, ReduceOp op);

// Divides `count` floats by `divisor` and converts them, with the arithmetic and the rounding of an
// AVG. The dtypes are the same, or else float32 and a 16-bit float. The two may be the same memory
// only if their dtypes are the same.
void Convert(DType from, const std::byte* source, DType to, std::byte* destination, size_t count,
             int divisor = 1);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_REDUCE_REDUCE_H_
