#include "collectives/hierarchical/conversions.h"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cstdint>
#include <cstring>

namespace shoal::hierarchical {
namespace {

constexpr uint32_t kMagnitude = 0x7fffffff;
constexpr uint32_t kInfinity = 0x7f800000;

// What float32's exponent exceeds float16's by, and the bits of fraction that it has more.
constexpr uint32_t kRebias = (127 - 15) << 23;
constexpr int kDropped = 13;

// Floats from 0.5 on are as far apart as float16's denormals, so adding it converts them.
constexpr float kDenormalBase = 0.5F;

// With no branch, so that the loops are vectorised.
uint32_t Select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

uint32_t ShiftToNearestEven(uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

uint32_t FromFloat16(uint16_t half) {
  const uint32_t code = half & 0x7fff;
  const float denormal =
      std::bit_cast<float>(std::bit_cast<uint32_t>(kDenormalBase) + code) - kDenormalBase;
  const uint32_t normal = (code << kDropped) + Select(code >= 0x7c00, 2 * kRebias, kRebias);
  return Select(code < 0x400, std::bit_cast<uint32_t>(denormal), normal) | (half & 0x8000U) << 16;
}

uint16_t ToFloat16(uint32_t bits) {
  const uint32_t magnitude = bits & kMagnitude;
  const uint32_t denormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + kDenormalBase) -
      std::bit_cast<uint32_t>(kDenormalBase);
  const uint32_t normal = std::min(ShiftToNearestEven(magnitude - kRebias, kDropped), 0x7c00U);
  const uint32_t code = Select(magnitude < kRebias + (1 << 23), denormal, normal);
  return Select(magnitude > kInfinity, 0x7e00, code | (bits >> 16 & 0x8000));
}

uint32_t FromBFloat16(uint16_t half) { return uint32_t{half} << 16; }

uint16_t ToBFloat16(uint32_t bits) {
  return Select((bits & kMagnitude) > kInfinity, 0x7fc0, ShiftToNearestEven(bits, 16));
}

template <typename From, typename Function>
[[gnu::noinline]] void Loop(const std::byte* source, size_t count, std::byte* destination,
                            Function function) {
  for (size_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, source + i * sizeof value, sizeof value);
    const auto result = function(value);
    std::memcpy(destination + i * sizeof result, &result, sizeof result);
  }
}

template <typename From, typename Function>
void Transform(Bytes source, std::byte* destination, Function function) {
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  Loop<From>(source.data(), source.size() / sizeof(From), destination, function);
  std::fesetenv(&callers);
}

template <typename T>
void DivideBy(Bytes values, T divisor) {
  Transform<T>(values, values.data(), [divisor](T value) { return value / divisor; });
}

}  // namespace

void Widen(DType dtype, Bytes narrow, std::byte* wide) {
  if (dtype == DType::kFloat16) {
    Transform<uint16_t>(narrow, wide, [](uint16_t half) { return FromFloat16(half); });
  } else {
    Transform<uint16_t>(narrow, wide, [](uint16_t half) { return FromBFloat16(half); });
  }
}

void Narrow(DType dtype, Bytes wide, std::byte* narrow) {
  if (dtype == DType::kFloat16) {
    Transform<uint32_t>(wide, narrow, [](uint32_t bits) { return ToFloat16(bits); });
  } else {
    Transform<uint32_t>(wide, narrow, [](uint32_t bits) { return ToBFloat16(bits); });
  }
}

void Divide(DType dtype, Bytes values, int divisor) {
  if (dtype == DType::kFloat32 || dtype == DType::kComplex64) {
    DivideBy(values, static_cast<float>(divisor));
  } else {
    DivideBy(values, static_cast<double>(divisor));
  }
}

}  // namespace shoal::hierarchical
