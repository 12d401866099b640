#include "collectives/reduce/scalar_kernels.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "collectives/reduce/float_mode.h"
#include "collectives/reduce/small_float.h"

namespace shoal::reduce_internal {
namespace {

template <typename T>
T Read(const ReduceArgs& args, size_t source, size_t index) {
  T value;
  std::memcpy(&value, args.sources[source] + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void Write(const ReduceArgs& args, size_t index, const T& value) {
  std::memcpy(args.destination + index * sizeof(T), &value, sizeof(T));
  if (args.second_destination != nullptr) {
    std::memcpy(args.second_destination + index * sizeof(T), &value, sizeof(T));
  }
}

template <ReduceOp kOp>
float Combine(float a, float b) {
  if constexpr (kOp == ReduceOp::kProduct) {
    return a * b;
  } else if constexpr (kOp == ReduceOp::kMin) {
    return std::isnan(b) || b < a || (b == a && std::signbit(b)) ? b : a;
  } else if constexpr (kOp == ReduceOp::kMax) {
    return -Combine<ReduceOp::kMin>(-a, -b);
  } else {
    return a + b;
  }
}

template <typename Float8>
constexpr std::array<float, 256> kValueOfCode = [] {
  std::array<float, 256> values{};
  for (size_t code = 0; code < values.size(); ++code) values[code] = Float8::Widen(code);
  return values;
}();

template <typename Float8, ReduceOp kOp>
void ReduceFloat8(const ReduceArgs& args) {
  for (size_t i = 0; i < args.count; ++i) {
    const auto operand = [&](size_t source) {
      const float value = kValueOfCode<Float8>[Read<uint8_t>(args, source, i)];
      return kOp == ReduceOp::kPremulSum ? value * static_cast<float>(args.factors[source]) : value;
    };
    float result = operand(0);
    for (size_t s = 1; s < args.source_count; ++s) result = Combine<kOp>(result, operand(s));
    if (kOp == ReduceOp::kAvg) result /= static_cast<float>(args.source_count);
    Write(args, i, Float8::Narrow(result));
  }
}

template <typename Float8>
ReduceKernel FindFloat8Kernel(ReduceOp op) {
  using enum ReduceOp;
  if (op == kSum) return InStandardMode<ReduceFloat8<Float8, kSum>>;
  if (op == kAvg) return InStandardMode<ReduceFloat8<Float8, kAvg>>;
  if (op == kProduct) return InStandardMode<ReduceFloat8<Float8, kProduct>>;
  if (op == kMin) return InStandardMode<ReduceFloat8<Float8, kMin>>;
  if (op == kMax) return InStandardMode<ReduceFloat8<Float8, kMax>>;
  if (op == kPremulSum) return InStandardMode<ReduceFloat8<Float8, kPremulSum>>;
  return nullptr;
}

// float or double, behind SmallFloat's interface.
template <typename T>
struct WideFloat {
  using Bits = T;
  static T Widen(T value) { return value; }
  static T Narrow(T value) {
    return std::isnan(value) ? std::numeric_limits<T>::quiet_NaN() : value;
  }
};

template <typename Part>
void MultiplyComplex(const ReduceArgs& args) {
  using Pair = std::array<typename Part::Bits, 2>;
  for (size_t i = 0; i < args.count; ++i) {
    const auto first = Read<Pair>(args, 0, i);
    auto real = Part::Widen(first[0]);
    auto imaginary = Part::Widen(first[1]);
    for (size_t s = 1; s < args.source_count; ++s) {
      const auto next = Read<Pair>(args, s, i);
      const auto c = Part::Widen(next[0]);
      const auto d = Part::Widen(next[1]);
      const auto next_real = real * c - imaginary * d;
      imaginary = real * d + imaginary * c;
      real = next_real;
    }
    Write(args, i, Pair{Part::Narrow(real), Part::Narrow(imaginary)});
  }
}

// The sum is kept in a type that it can't overflow.
template <typename T>
void AverageIntegers(const ReduceArgs& args) {
  using Sum = std::conditional_t<sizeof(T) == 8, __int128, int64_t>;
  const auto divisor = static_cast<int64_t>(args.source_count);
  for (size_t i = 0; i < args.count; ++i) {
    Sum sum = 0;
    for (size_t s = 0; s < args.source_count; ++s) sum += Read<T>(args, s, i);
    // Dividing 128 bits is a library call.
    const auto low = static_cast<int64_t>(sum);
    Write(args, i, static_cast<T>(low == sum ? low / divisor : sum / divisor));
  }
}

}  // namespace

ReduceKernel FindScalarKernel(DType dtype, ReduceOp op) {
  using enum DType;
  if (dtype == kFloat8E4M3Fn) return FindFloat8Kernel<Float8E4M3Fn>(op);
  if (dtype == kFloat8E4M3Fnuz) return FindFloat8Kernel<Float8E4M3Fnuz>(op);
  if (dtype == kFloat8E5M2) return FindFloat8Kernel<Float8E5M2>(op);
  if (dtype == kFloat8E5M2Fnuz) return FindFloat8Kernel<Float8E5M2Fnuz>(op);
  if (op == ReduceOp::kProduct) {
    if (dtype == kComplex32) return InStandardMode<MultiplyComplex<Float16>>;
    if (dtype == kComplex64) return InStandardMode<MultiplyComplex<WideFloat<float>>>;
    if (dtype == kComplex128) return InStandardMode<MultiplyComplex<WideFloat<double>>>;
  }
  if (op == ReduceOp::kAvg) {
    if (dtype == kInt8) return AverageIntegers<int8_t>;
    if (dtype == kUint8) return AverageIntegers<uint8_t>;
    if (dtype == kInt16) return AverageIntegers<int16_t>;
    if (dtype == kUint16) return AverageIntegers<uint16_t>;
    if (dtype == kInt32) return AverageIntegers<int32_t>;
    if (dtype == kUint32) return AverageIntegers<uint32_t>;
    if (dtype == kInt64) return AverageIntegers<int64_t>;
    if (dtype == kUint64) return AverageIntegers<uint64_t>;
  }
  return nullptr;
}

}  // namespace shoal::reduce_internal
