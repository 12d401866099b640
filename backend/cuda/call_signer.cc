#include "backend/cuda/call_signer.h"

#include <algorithm>
#include <iterator>

namespace shoal {

CallSigner::CallSigner(int rank, int size) : rank_(rank), size_(size) {
  for (int peer = 0; peer < size; ++peer) {
    weight_to_all_ += WeightOfPair(rank, peer);
    weight_from_all_ += WeightOfPair(peer, rank);
  }
}

Signature CallSigner::Sign(Operation operation, DType dtype, ReduceOp op, int root, PartSizes input,
                           PartSizes output) const {
  const OperationTraits& traits = TraitsOf(operation);
  Signature signature = {operation, dtype, traits.reduces ? op : ReduceOp(), 0,
                         traits.rooted() ? root : 0};
  if (traits.uniform()) {
    signature.longest = output.each;
    return signature;
  }
  // The weighted sum of what this rank gives to `peers`, or takes from them.
  const auto weigh = [&](const PartSizes& sizes, Holders own, Holders peers, bool gives) {
    const auto weight = [&](int peer) {
      return gives ? WeightOfPair(rank_, peer) : WeightOfPair(peer, rank_);
    };
    uint64_t sum = 0;
    if (own == Holders::kRoot && rank_ != root) return sum;
    if (std::ssize(sizes.list) != size_) {
      signature.longest = std::max(signature.longest, sizes.each);
      if (peers == Holders::kRoot) return sizes.each * weight(root);
      return sizes.each * (gives ? weight_to_all_ : weight_from_all_);
    }
    for (int peer = 0; peer < size_; ++peer) {
      sum += sizes.list[peer] * weight(peer);
      signature.longest = std::max(signature.longest, sizes.list[peer]);
      if (sizes.list[peer] != sizes.list[0]) signature.flags = kUneven;
    }
    return sum;
  };
  const uint64_t given = weigh(input, traits.givers, traits.takers, /*gives=*/true);
  signature.balance = given - weigh(output, traits.takers, traits.givers, /*gives=*/false);
  return signature;
}

uint64_t DigestOf(const Signature& signature) {
  if (IsMessage(signature.operation)) return signature.longest;
  const OperationTraits& traits = TraitsOf(signature.operation);
  uint64_t word = static_cast<uint32_t>(signature.root);
  word = word << 8 | static_cast<uint8_t>(signature.operation);
  word = word << 8 | static_cast<uint8_t>(signature.op);
  word = word << 8 | (traits.reduces ? static_cast<uint8_t>(signature.dtype) : 0);
  word = word << 8 | (signature.flags & CallSigner::kOnIpcKernel);
  return MixBits(word) + (traits.uniform() ? signature.longest : 0);
}

}  // namespace shoal
