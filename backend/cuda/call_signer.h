// The signatures of calls that are forwarded to NCCL. They are made from sizes alone, and are
// compared only with each other. NCCL moves data as bytes, so a dtype counts only in a reduction.

#ifndef SHOAL_BACKEND_CUDA_CALL_SIGNER_H_
#define SHOAL_BACKEND_CUDA_CALL_SIGNER_H_

#include <cstdint>

#include "absl/types/span.h"
#include "collectives/operation.h"
#include "collectives/signature.h"

namespace shoal {

// The sizes of the parts of an input or an output, in bytes.
struct PartSizes {
  uint64_t each = 0;
  absl::Span<const uint64_t> list;  // If it has an entry for each rank, it replaces `each`.
};

class CallSigner {
 public:
  // For Signature::flags, beside its own.
  static constexpr uint8_t kOnIpcKernel = 32;
  static constexpr uint8_t kUneven = 64;

  CallSigner(int rank, int size);

  // A side that this rank does not have is ignored. It takes constant time unless there is a list.
  Signature Sign(Operation operation, DType dtype, ReduceOp op, int root, PartSizes input,
                 PartSizes output) const;

 private:
  const int rank_;
  const int size_;
  uint64_t weight_to_all_ = 0;
  uint64_t weight_from_all_ = 0;
};

// What must be equal on all ranks that make a collective, or on the two sides of a message.
uint64_t DigestOf(const Signature& signature);

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_CALL_SIGNER_H_
