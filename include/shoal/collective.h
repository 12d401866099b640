// Buffers, and the collectives that ProcessGroup::Run and Start take.
//
// An input may be the very same memory as an output, or as one part of it. Any other overlap is
// refused. An argument that only the root uses is ignored on the other ranks.

#ifndef SHOAL_COLLECTIVE_H_
#define SHOAL_COLLECTIVE_H_

#include <bit>
#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#include "shoal/status.h"

namespace SHOAL_API_NAMESPACE {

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

size_t SizeOf(DType dtype);

// The DType of a C++ type. The 8-bit and 16-bit floats have none: name their DType instead.
template <typename T>
constexpr DType DTypeOf() {
  using enum DType;
  if constexpr (std::same_as<T, bool>) {
    return kBool;
  } else if constexpr (std::integral<T>) {
    constexpr DType kSigned[] = {kInt8, kInt16, kInt32, kInt64};
    constexpr DType kUnsigned[] = {kUint8, kUint16, kUint32, kUint64};
    return (std::is_signed_v<T> ? kSigned : kUnsigned)[std::countr_zero(sizeof(T))];
  } else if constexpr (std::same_as<T, float>) {
    return kFloat32;
  } else if constexpr (std::same_as<T, double>) {
    return kFloat64;
  } else if constexpr (std::same_as<T, std::complex<float>>) {
    return kComplex64;
  } else if constexpr (std::same_as<T, std::complex<double>>) {
    return kComplex128;
  } else {
    static_assert(std::same_as<T, std::byte>, "pass {pointer, count, dtype} for this type");
    return kBytes;
  }
}

// A view of `count` consecutive elements, at any alignment. `Void` is void or const void.
template <typename Void>
struct BasicBuffer;

// What Shoal may write to. Const memory does not convert to it.
using Buffer = BasicBuffer<void>;

// What Shoal only reads.
using ConstBuffer = BasicBuffer<const void>;

template <typename Void>
struct BasicBuffer {
  BasicBuffer() = default;
  BasicBuffer(Void* data, size_t count, DType dtype) : data(data), count(count), dtype(dtype) {}

  template <typename T>
    requires std::convertible_to<T*, Void*>
  BasicBuffer(T* data, size_t count) : BasicBuffer(data, count, DTypeOf<std::remove_cv_t<T>>()) {}

  // A vector, an array or a span. A temporary vector is refused, as the view would outlive it.
  template <std::ranges::contiguous_range Range, typename T = std::ranges::range_value_t<Range>>
    requires std::ranges::borrowed_range<Range> &&
             std::convertible_to<decltype(std::ranges::data(std::declval<Range&>())), Void*> &&
             (!std::same_as<T, Buffer> && !std::same_as<T, ConstBuffer>)
  BasicBuffer(Range&& range)  // NOLINT(google-explicit-constructor)
      : BasicBuffer(std::ranges::data(range), std::ranges::size(range)) {}

  template <std::same_as<void> Mutable>
    requires std::is_const_v<Void>
  BasicBuffer(const BasicBuffer<Mutable>& other)  // NOLINT(google-explicit-constructor)
      : BasicBuffer(other.data, other.count, other.dtype) {}

  size_t bytes() const { return count * SizeOf(dtype); }

  Void* data = nullptr;
  size_t count = 0;
  DType dtype = DType::kBytes;
};

// One buffer for each rank: either a whole that is cut into equal parts, or a list of buffers,
// which may differ in size. The list is copied, and the elements are not.
template <typename View>
struct BasicParts {
  BasicParts() = default;

  template <std::convertible_to<View> Whole>
  BasicParts(Whole&& whole)  // NOLINT(google-explicit-constructor)
      : whole(std::forward<Whole>(whole)) {}

  template <typename T>
    requires std::constructible_from<View, T*, size_t>
  BasicParts(T* data, size_t count) : whole(data, count) {}

  template <typename T>
    requires std::constructible_from<View, T*, size_t, DType>
  BasicParts(T* data, size_t count, DType dtype) : whole(data, count, dtype) {}

  template <std::ranges::common_range List, typename T = std::ranges::range_value_t<List>>
    requires(std::same_as<T, Buffer> || std::same_as<T, View>)
  BasicParts(const List& buffers)  // NOLINT(google-explicit-constructor)
      : list(std::in_place, std::ranges::begin(buffers), std::ranges::end(buffers)) {}

  View whole;
  std::optional<std::vector<View>> list;  // If it is set, `whole` is not used.
};

using Parts = BasicParts<Buffer>;
using ConstParts = BasicParts<ConstBuffer>;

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

// How the ranks' values are combined.
struct Reduction {
  // NOLINTNEXTLINE(google-explicit-constructor): an op alone is a whole reduction.
  constexpr Reduction(ReduceOp op = ReduceOp::kSum, double factor = 1) : op(op), factor(factor) {}

  ReduceOp op;
  double factor;  // For kPremulSum. Ranks may pass different factors.
};

enum class Operation : uint8_t {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kGather,
  kScatter,
  kAllToAll,
  kBarrier,
  kSend,
  kReceive,
};

// The names that torch uses.
const char* NameOf(DType dtype);
const char* NameOf(ReduceOp op);
const char* NameOf(Operation operation);

// Threads that a caller lends to a large collective, which spreads its copying and reducing over
// them. Results have the same bits with any number. Shoal calls these functions only on the
// program's own threads, never on one that it has started.
class Executor {
 public:
  virtual ~Executor() = default;

  // How many tasks it can run at once while keeping no more than `cores` cores busy.
  virtual int Concurrency(int cores) const = 0;

  // Runs task(0) to task(count - 1), in any order and on any threads, and returns when all have
  // ended. The tasks never wait, and neither they nor this may throw.
  virtual void ParallelFor(int count, const std::function<void(int)>& task) = 0;
};

// One rank's arguments for a collective. Make one with the functions below. It can be run any
// number of times.
struct Collective {
  Operation operation = Operation::kBarrier;
  ConstParts input = {};
  Parts output = {};
  Reduction reduction = {};
  int root = 0;
  std::optional<Duration> timeout = std::nullopt;  // Replaces the group's timeout for this call.
  Executor* executor = nullptr;                    // ProcessGroup::Run may use it. Start does not.
};

// Every rank gets the reduction of all inputs.
inline Collective AllReduce(ConstBuffer input, Buffer output, Reduction reduction = {}) {
  return {Operation::kAllReduce, input, output, reduction};
}
inline Collective AllReduce(Buffer data, Reduction reduction = {}) {
  return AllReduce(data, data, reduction);
}

// The root's `data` becomes the reduction of all. The others' is left as it was.
inline Collective Reduce(Buffer data, int root, Reduction reduction = {}) {
  return {Operation::kReduce, data, data, reduction, root};
}

// Rank r gets the reduction of every rank's part r.
inline Collective ReduceScatter(ConstParts input, Buffer output, Reduction reduction = {}) {
  return {Operation::kReduceScatter, std::move(input), output, reduction};
}

// Every rank's `data` becomes the root's.
inline Collective Broadcast(Buffer data, int root) {
  return {Operation::kBroadcast, data, data, {}, root};
}

// Part r of every output becomes rank r's input.
inline Collective AllGather(ConstBuffer input, Parts output) {
  return {Operation::kAllGather, input, std::move(output)};
}

// Part r of the root's output becomes rank r's input.
inline Collective Gather(ConstBuffer input, Parts output, int root) {
  return {Operation::kGather, input, std::move(output), {}, root};
}

// Rank r gets part r of the root's input.
inline Collective Scatter(ConstParts input, Buffer output, int root) {
  return {Operation::kScatter, std::move(input), output, {}, root};
}

// Part s of rank r's output becomes part r of rank s's input.
inline Collective AllToAll(ConstParts input, Parts output) {
  return {Operation::kAllToAll, std::move(input), std::move(output)};
}

// Ends on no rank before it has begun on all.
inline Collective Barrier() { return {}; }

}  // namespace SHOAL_API_NAMESPACE

#endif  // SHOAL_COLLECTIVE_H_
