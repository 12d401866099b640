// The reductions that no instruction set has vector instructions for: those of 8-bit floats, the
// product of complex numbers, and the mean of integers.

#ifndef SHOAL_COLLECTIVES_REDUCE_SCALAR_KERNELS_H_
#define SHOAL_COLLECTIVES_REDUCE_SCALAR_KERNELS_H_

#include "collectives/reduce/reduce.h"

namespace shoal::reduce_internal {

// Null for any other pair.
ReduceKernel FindScalarKernel(DType dtype, ReduceOp op);

}  // namespace shoal::reduce_internal

#endif  // SHOAL_COLLECTIVES_REDUCE_SCALAR_KERNELS_H_
