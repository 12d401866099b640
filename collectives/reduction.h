#ifndef SHOAL_COLLECTIVES_REDUCTION_H_
#define SHOAL_COLLECTIVES_REDUCTION_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace shoal {

enum class ReduceOp : uint8_t {
  kSum,
  kAvg,  // The sum divided by the number of ranks. Truncates toward zero on integers.
  kProduct,
  kMin,  // kMin and kMax give NaN if any rank has one.
  kMax,
  kBitAnd,
  kBitOr,
  kBitXor,
  kPremulSum,  // The sum of each rank's values times that rank's factor.
};

inline constexpr int kReduceOpCount = static_cast<int>(ReduceOp::kPremulSum) + 1;

// The name that torch uses.
constexpr const char* NameOf(ReduceOp op) {
  constexpr std::array<const char*, kReduceOpCount> kNames = {
      "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"};
  return kNames[static_cast<size_t>(op)];
}

// How the ranks' values are combined.
struct Reduction {
  // NOLINTNEXTLINE(google-explicit-constructor): an op alone is a whole reduction.
  constexpr Reduction(ReduceOp op = ReduceOp::kSum, double factor = 1) : op(op), factor(factor) {}

  ReduceOp op;
  double factor;  // For kPremulSum. Ranks may pass different factors.
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_REDUCTION_H_
