#include "tests/cc/reduce_reference.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace shoal::testing {
namespace {

using enum DType;
using enum ReduceOp;

bool IsInteger(DType dtype) { return dtype >= kInt8 && dtype <= kUint64; }
bool IsComplex(DType dtype) { return dtype >= kComplex32; }

uint64_t BitsAt(const ByteVector& bytes, size_t index, size_t size) {
  uint64_t bits = 0;
  std::memcpy(&bits, &bytes[index * size], size);
  return bits;
}

// A float of 8 or 16 bits, as the list of its values.
class NarrowFloat {
 public:
  NarrowFloat(int mantissa_bits, int bias, uint32_t sign, uint32_t largest, uint32_t overflow,
              uint32_t nan)
      : sign_(sign), largest_(largest), overflow_(overflow), nan_(nan) {
    // One more than is finite: what rounds to that one has overflowed.
    for (uint32_t code = 0; code <= largest + 1; ++code) {
      const int exponent = static_cast<int>(code >> mantissa_bits);
      const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
      values_.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                      : std::ldexp(1 + fraction, exponent - bias));
    }
  }

  float Decode(uint64_t bits) const {
    const uint64_t code = bits % sign_;
    if (bits == nan_ || (code > largest_ && code != overflow_)) return NAN;
    const float magnitude = code > largest_ ? INFINITY : static_cast<float>(values_[code]);
    return bits >= sign_ ? -magnitude : magnitude;
  }

  uint64_t Encode(float value) const {
    if (std::isnan(value)) return nan_;
    const double magnitude = std::abs(value);
    size_t code = std::upper_bound(values_.begin(), values_.end(), magnitude) - values_.begin() - 1;
    if (code <= largest_) {
      const double middle = (values_[code] + values_[code + 1]) / 2;
      if (magnitude > middle || (magnitude == middle && code % 2 == 1)) ++code;
    }
    if (code > largest_) code = overflow_;
    const bool has_negative_zero = nan_ != sign_;
    return std::signbit(value) && (code != 0 || has_negative_zero) ? code | sign_ : code;
  }

 private:
  uint32_t sign_, largest_, overflow_, nan_;
  std::vector<double> values_;
};

template <typename T>
struct NativeFloat {
  T Decode(uint64_t bits) const {
    T value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  uint64_t Encode(T value) const {
    if (std::isnan(value)) value = std::numeric_limits<T>::quiet_NaN();
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    return bits;
  }
};

template <typename T>
T CombineFloats(ReduceOp op, T a, T b) {
  if (op == kProduct) return a * b;
  if (op != kMin && op != kMax) return a + b;
  if (std::isnan(a) || std::isnan(b)) return NAN;
  const bool a_is_less = a == b ? std::signbit(a) : a < b;
  return a_is_less == (op == kMin) ? a : b;
}

template <typename Format>
ByteVector ReduceFloats(const Format& format, DType dtype, ReduceOp op,
                        const std::vector<ByteVector>& sources,
                        const std::vector<double>& factors) {
  using T = decltype(format.Decode(0));
  const size_t size = SizeOf(dtype) / (IsComplex(dtype) ? 2 : 1);
  const auto operand = [&](size_t source, size_t index) {
    const T value = format.Decode(BitsAt(sources[source], index, size));
    return op == kPremulSum ? value * static_cast<T>(factors[source]) : value;
  };
  ByteVector result(sources[0].size());
  for (size_t i = 0; i < result.size() / size; ++i) {
    T value = operand(0, i);
    if (IsComplex(dtype) && op == kProduct) {
      const size_t at = i - i % 2;
      T parts[2] = {operand(0, at), operand(0, at + 1)};
      for (size_t s = 1; s < sources.size(); ++s) {
        const T real = parts[0] * operand(s, at) - parts[1] * operand(s, at + 1);
        parts[1] = parts[0] * operand(s, at + 1) + parts[1] * operand(s, at);
        parts[0] = real;
      }
      value = parts[i % 2];
    } else {
      for (size_t s = 1; s < sources.size(); ++s) value = CombineFloats(op, value, operand(s, i));
    }
    if (op == kAvg) value /= static_cast<T>(sources.size());
    const uint64_t bits = format.Encode(value);
    std::memcpy(&result[i * size], &bits, size);
  }
  return result;
}

__int128 CombineIntegers(ReduceOp op, __int128 a, __int128 b) {
  if (op == kProduct) return static_cast<uint64_t>(a) * static_cast<uint64_t>(b);
  if (op == kMin) return std::min(a, b);
  if (op == kMax) return std::max(a, b);
  if (op == kBitAnd) return a & b;
  if (op == kBitOr) return a | b;
  if (op == kBitXor) return a ^ b;
  return a + b;
}

ByteVector ReduceIntegers(DType dtype, ReduceOp op, const std::vector<ByteVector>& sources) {
  const size_t size = SizeOf(dtype);
  const bool is_signed = NameOf(dtype)[0] == 'i';
  const auto operand = [&](size_t source, size_t index) -> __int128 {
    const __int128 bits = BitsAt(sources[source], index, size);
    if (dtype == kBool) return bits != 0 ? 1 : 0;
    const __int128 range = __int128{1} << (8 * size);
    return is_signed && bits >= range / 2 ? bits - range : bits;
  };
  ByteVector result(sources[0].size());
  for (size_t i = 0; i < result.size() / size; ++i) {
    __int128 value = operand(0, i);
    for (size_t s = 1; s < sources.size(); ++s) value = CombineIntegers(op, value, operand(s, i));
    if (op == kAvg) value /= static_cast<int64_t>(sources.size());
    if (dtype == kBool) value = value != 0 ? 1 : 0;
    std::memcpy(&result[i * size], &value, size);
  }
  return result;
}

}  // namespace

bool IsMeaningful(DType dtype, ReduceOp op) {
  if (dtype == kBytes) return false;
  const bool has_bits = dtype == kBool || IsInteger(dtype);
  if (op == kBitAnd || op == kBitOr || op == kBitXor) return has_bits;
  if (op == kPremulSum) return !has_bits;
  if (op == kAvg) return dtype != kBool;
  if (op == kMin || op == kMax) return !IsComplex(dtype);
  return true;
}

ByteVector ReferenceReduce(DType dtype, ReduceOp op, const std::vector<ByteVector>& sources,
                           const std::vector<double>& factors) {
  static const NarrowFloat e4m3fn(3, 7, 0x80, 0x7e, 0x7e, 0x7f);
  static const NarrowFloat e4m3fnuz(3, 8, 0x80, 0x7f, 0x80, 0x80);
  static const NarrowFloat e5m2(2, 15, 0x80, 0x7b, 0x7c, 0x7f);
  static const NarrowFloat e5m2fnuz(2, 16, 0x80, 0x7f, 0x80, 0x80);
  static const NarrowFloat float16(10, 15, 0x8000, 0x7bff, 0x7c00, 0x7e00);
  static const NarrowFloat bfloat16(7, 127, 0x8000, 0x7f7f, 0x7f80, 0x7fc0);
  const auto as = [&](const auto& format) {
    return ReduceFloats(format, dtype, op, sources, factors);
  };
  if (dtype == kFloat8E4M3Fn) return as(e4m3fn);
  if (dtype == kFloat8E4M3Fnuz) return as(e4m3fnuz);
  if (dtype == kFloat8E5M2) return as(e5m2);
  if (dtype == kFloat8E5M2Fnuz) return as(e5m2fnuz);
  if (dtype == kBFloat16) return as(bfloat16);
  if (dtype == kFloat16 || dtype == kComplex32) return as(float16);
  if (dtype == kFloat32 || dtype == kComplex64) return as(NativeFloat<float>());
  if (dtype == kFloat64 || dtype == kComplex128) return as(NativeFloat<double>());
  return ReduceIntegers(dtype, op, sources);
}

}  // namespace shoal::testing
