// Scalar conversions between float32 and the narrower floats, with the same results as torch's.

#ifndef SHOAL_COLLECTIVES_REDUCE_SMALL_FLOAT_H_
#define SHOAL_COLLECTIVES_REDUCE_SMALL_FLOAT_H_

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

namespace shoal::reduce_internal {

// How a format spends its special codes, which decides what overflow gives.
enum class Specials : uint8_t {
  kIeee,          // The top exponent is infinity or NaN. Overflow gives infinity.
  kFinite,        // No infinity, and all ones is NaN. Overflow saturates.
  kUnsignedZero,  // No infinity, and the code of -0 is NaN. Overflow gives NaN.
};

template <typename BitsType, int kMantissaBits, int kBias, Specials kSpecials>
class SmallFloat {
 public:
  using Bits = BitsType;

  static constexpr float Widen(Bits bits) {
    const uint32_t code = bits & (kSign - 1);
    float magnitude = 0;
    if (code > kLargest) {
      const bool infinite = kSpecials == Specials::kIeee && code == kOverflow;
      magnitude = infinite ? Limits::infinity() : Limits::quiet_NaN();
    } else if (code >= (1U << kMantissaBits)) {
      magnitude = std::bit_cast<float>((code << kDroppedBits) + (kRebias << 23));
    } else if (kSpecials == Specials::kUnsignedZero && bits == kSign) {
      magnitude = Limits::quiet_NaN();
    } else {
      magnitude = static_cast<float>(code) * kSmallestDenormal;
    }
    return (bits & kSign) != 0 ? -magnitude : magnitude;
  }

  // Rounds to nearest even.
  static constexpr Bits Narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000) return kNan;
    const uint32_t code = std::min(Round(magnitude), kOverflow);
    if (kSpecials == Specials::kUnsignedZero && code == 0) return 0;
    return static_cast<Bits>(code | (bits == magnitude ? 0 : kSign));
  }

 private:
  using Limits = std::numeric_limits<float>;

  static constexpr uint32_t kSign = 1U << (8 * sizeof(Bits) - 1);
  static constexpr uint32_t kDroppedBits = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = 127 - kBias;
  static constexpr float kSmallestDenormal =
      std::bit_cast<float>((kRebias + 1 - kMantissaBits) << 23);

  static constexpr uint32_t kLargest = kSpecials == Specials::kIeee
                                           ? kSign - (1U << kMantissaBits) - 1
                                           : kSign - (kSpecials == Specials::kFinite ? 2 : 1);
  static constexpr uint32_t kOverflow = kSpecials == Specials::kFinite ? kLargest : kLargest + 1;
  static constexpr Bits kNan = kSpecials == Specials::kUnsignedZero ? kSign
                               : sizeof(Bits) == 1                  ? 0x7f
                                                                    : 0x7e00;

  static constexpr uint32_t ShiftToNearestEven(uint32_t value, uint32_t shift) {
    return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
  }

  // The code nearest to a float32 magnitude, as if the exponent had no upper limit.
  static constexpr uint32_t Round(uint32_t magnitude) {
    const uint32_t exponent = magnitude >> 23;
    if (exponent > kRebias) return ShiftToNearestEven(magnitude - (kRebias << 23), kDroppedBits);
    const uint32_t significand = (magnitude & 0x7fffff) | 0x800000;
    return ShiftToNearestEven(significand, std::min(kDroppedBits + 1 + kRebias - exponent, 31U));
  }
};

using Float8E4M3Fn = SmallFloat<uint8_t, 3, 7, Specials::kFinite>;
using Float8E4M3Fnuz = SmallFloat<uint8_t, 3, 8, Specials::kUnsignedZero>;
using Float8E5M2 = SmallFloat<uint8_t, 2, 15, Specials::kIeee>;
using Float8E5M2Fnuz = SmallFloat<uint8_t, 2, 16, Specials::kUnsignedZero>;
using Float16 = SmallFloat<uint16_t, 10, 15, Specials::kIeee>;

}  // namespace shoal::reduce_internal

#endif  // SHOAL_COLLECTIVES_REDUCE_SMALL_FLOAT_H_
