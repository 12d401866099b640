#ifndef SHOAL_COLLECTIVES_DTYPE_H_
#define SHOAL_COLLECTIVES_DTYPE_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace shoal {

// The type of a buffer's elements.
enum class DType : uint8_t {
  kBytes,  // Opaque: can be moved, but not reduced.
  kBool,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat8E4M3Fn,
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
};

inline constexpr int kDTypeCount = static_cast<int>(DType::kComplex128) + 1;

namespace dtype_internal {

struct Info {
  const char* name;
  size_t size;
};

inline constexpr std::array<Info, kDTypeCount> kInfo = {{
    {"bytes", 1},         {"bool", 1},
    {"int8", 1},          {"uint8", 1},
    {"int16", 2},         {"uint16", 2},
    {"int32", 4},         {"uint32", 4},
    {"int64", 8},         {"uint64", 8},
    {"float8_e4m3fn", 1}, {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},   {"float8_e5m2fnuz", 1},
    {"float16", 2},       {"bfloat16", 2},
    {"float32", 4},       {"float64", 8},
    {"complex32", 4},     {"complex64", 8},
    {"complex128", 16},
}};

}  // namespace dtype_internal

constexpr size_t SizeOf(DType dtype) {
  return dtype_internal::kInfo[static_cast<size_t>(dtype)].size;
}

// The name that torch uses.
constexpr const char* NameOf(DType dtype) {
  return dtype_internal::kInfo[static_cast<size_t>(dtype)].name;
}

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_DTYPE_H_
