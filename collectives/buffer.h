#ifndef SHOAL_COLLECTIVES_BUFFER_H_
#define SHOAL_COLLECTIVES_BUFFER_H_

#include <bit>
#include <complex>
#include <concepts>
#include <cstddef>
#include <ranges>
#include <type_traits>

#include "absl/types/span.h"
#include "collectives/dtype.h"

namespace shoal {

// The DType of a C++ type. The 8-bit and 16-bit floats have none: name their DType instead.
template <typename T>
constexpr DType DTypeOf() {
  if constexpr (std::same_as<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::integral<T>) {
    constexpr std::array kSigned = {DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64};
    constexpr std::array kUnsigned = {DType::kUint8, DType::kUint16, DType::kUint32,
                                      DType::kUint64};
    return (std::is_signed_v<T> ? kSigned : kUnsigned)[std::countr_zero(sizeof(T))];
  } else if constexpr (std::same_as<T, float>) {
    return DType::kFloat32;
  } else if constexpr (std::same_as<T, double>) {
    return DType::kFloat64;
  } else if constexpr (std::same_as<T, std::complex<float>>) {
    return DType::kComplex64;
  } else if constexpr (std::same_as<T, std::complex<double>>) {
    return DType::kComplex128;
  } else {
    static_assert(std::same_as<T, std::byte>, "pass Buffer(pointer, count, dtype) for this type");
    return DType::kBytes;
  }
}

// A view of `count` consecutive elements, at any alignment. Like iovec, it serves for reading and
// for writing: an input is only read, and may be const.
struct Buffer {
  Buffer() = default;

  Buffer(const void* data, size_t count, DType dtype)
      : data(static_cast<std::byte*>(const_cast<void*>(data))), count(count), dtype(dtype) {}

  template <typename T>
  Buffer(const T* data, size_t count) : Buffer(data, count, DTypeOf<T>()) {}

  // A vector, an array or a span.
  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range> &&
             (!std::same_as<std::ranges::range_value_t<Range>, Buffer>)
  // NOLINTNEXTLINE(google-explicit-constructor)
  Buffer(Range&& range) : Buffer(std::ranges::data(range), std::ranges::size(range)) {}

  size_t bytes() const { return count * SizeOf(dtype); }

  std::byte* data = nullptr;
  size_t count = 0;
  DType dtype = DType::kBytes;
};

// One buffer for each rank: either a whole that is cut into equal parts, or a list, whose buffers
// may differ in size. A view, like Buffer.
struct Parts {
  Parts() = default;

  template <std::convertible_to<Buffer> Whole>
  // NOLINTNEXTLINE(google-explicit-constructor, bugprone-forwarding-reference-overload)
  Parts(Whole&& whole) : whole(std::forward<Whole>(whole)) {}

  template <std::convertible_to<absl::Span<const Buffer>> List>
  Parts(const List& list) : list(list), listed(true) {}  // NOLINT(google-explicit-constructor)

  // The list, or the whole alone.
  absl::Span<const Buffer> buffers() const {
    return listed ? list : absl::MakeConstSpan(&whole, 1);
  }

  Buffer whole;
  absl::Span<const Buffer> list;
  bool listed = false;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_BUFFER_H_
