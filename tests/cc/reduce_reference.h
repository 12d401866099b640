// What each reduction should give, worked out slowly and without the product's code.

#ifndef SHOAL_TESTS_CC_REDUCE_REFERENCE_H_
#define SHOAL_TESTS_CC_REDUCE_REFERENCE_H_

#include <cstddef>
#include <vector>

#include "collectives/dtype.h"
#include "collectives/reduction.h"

namespace shoal::testing {

using ByteVector = std::vector<std::byte>;

bool IsMeaningful(DType dtype, ReduceOp op);

// `sources` are of one size, in rank order. Only kPremulSum reads `factors`.
ByteVector ReferenceReduce(DType dtype, ReduceOp op, const std::vector<ByteVector>& sources,
                           const std::vector<double>& factors = {});

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_REDUCE_REFERENCE_H_
