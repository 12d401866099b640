// The arithmetic that a reduction needs when it is split between machines. Like the kernels in
// collectives/reduce, it rounds to nearest even whatever the thread's floating-point mode, gives
// the positive quiet NaN, and takes any alignment.

#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_CONVERSIONS_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_CONVERSIONS_H_

#include <cstddef>

#include "collectives/call.h"
#include "collectives/dtype.h"

namespace shoal::hierarchical {

// `narrow` holds float16 or bfloat16, as `dtype` says, and `wide` as many float32.
void Widen(DType dtype, Bytes narrow, std::byte* wide);
void Narrow(DType dtype, Bytes wide, std::byte* narrow);

// Divides, in place, float32 or float64 values, or complex ones made of those.
void Divide(DType dtype, Bytes values, int divisor);

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_CONVERSIONS_H_
