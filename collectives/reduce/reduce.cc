// One loop serves every format and operation. It takes a block of elements through all the sources
// in registers and then stores it: blocks of kUnroll vectors first, then of one vector, then of one
// element. All three run the same arithmetic, so an element's place makes no difference.

#include "collectives/reduce/reduce.h"

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "collectives/reduce/float_mode.h"
#include "collectives/reduce/scalar_kernels.h"

// That leaves AVX-512, AVX2, NEON, and plain scalar code for any other CPU.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_BROKEN_EMU128 1
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/reduce/reduce.cc"
#include "hwy/foreach_target.h"
// The rest must follow foreach_target.h.
#include "collectives/reduce/formats-inl.h"
#include "collectives/reduce/operations-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::reduce_internal::HWY_NAMESPACE {
namespace {

// Enough independent chains to hide an addition's latency, and few enough for 16 registers.
constexpr size_t kUnroll = 4;

// Reduces the whole blocks between two byte offsets, and returns the offset after the last.
template <typename Format, typename Op, size_t kVectors, typename D>
HWY_INLINE size_t ReduceBlocks(D d, const ReduceArgs& args, size_t source_count, size_t offset,
                               size_t end) {
  constexpr size_t kBlockBytes = kVectors * kLanes<D> * Format::kBytes;
  // Copied, since the compiler must assume that each store changes `args`.
  const std::byte* const* const sources = args.sources;
  const std::byte* const first = sources[0];
  const std::byte* const last = sources[source_count - 1];
  const double* const factors = args.factors;
  std::byte* const destination = args.destination;
  std::byte* const second_destination = args.second_destination;

  for (; offset + kBlockBytes <= end; offset += kBlockBytes) {
    hn::Vec<D> block[kVectors];
    HWY_UNROLL(4)
    for (size_t i = 0; i < kVectors; ++i) {
      block[i] = Op::Prepare(d, Format::template Load<kVectors>(d, first + offset, i), factors, 0);
    }
    for (size_t s = 1; s < source_count; ++s) {
      const std::byte* const from = (source_count == 2 ? last : sources[s]) + offset;
      HWY_UNROLL(4)
      for (size_t i = 0; i < kVectors; ++i) {
        const auto next = Op::Prepare(d, Format::template Load<kVectors>(d, from, i), factors, s);
        block[i] = Op::Combine(d, block[i], next);
      }
    }
    HWY_UNROLL(4)
    for (size_t i = 0; i < kVectors; ++i) block[i] = Op::Finish(d, block[i], source_count);
    Format::Store(d, block, destination + offset);
    if (second_destination != nullptr) Format::Store(d, block, second_destination + offset);
  }
  return offset;
}

template <typename Format, typename Op>
HWY_NOINLINE void ReduceElements(const ReduceArgs& args, size_t offset, size_t end) {
  const hn::CappedTag<typename Format::Lane, 1> d;
  ReduceBlocks<Format, Op, 1>(d, args, args.source_count, offset, end);
}

template <typename Format, typename Op>
HWY_NOINLINE void ReduceVectors(const ReduceArgs& args, size_t end) {
  const hn::ScalableTag<typename Format::Lane> d;
  const size_t sources = args.source_count;
  // Two sources get a loop of their own, with nothing in it but loads, arithmetic and stores.
  size_t offset = sources == 2 ? ReduceBlocks<Format, Op, kUnroll>(d, args, 2, 0, end)
                               : ReduceBlocks<Format, Op, kUnroll>(d, args, sources, 0, end);
  offset = ReduceBlocks<Format, Op, 1>(d, args, sources, offset, end);
  if (offset != end) ReduceElements<Format, Op>(args, offset, end);
}

// An element of the dtype is `kParts` of the format's: complex numbers add as pairs of floats, and
// integers have their bits combined as bytes.
template <typename Format, typename Op, size_t kParts>
void Reduce(const ReduceArgs& args) {
  const size_t end = args.count * kParts * Format::kBytes;
  constexpr size_t kVectorLanes = kLanes<hn::ScalableTag<typename Format::Lane>>;
  if constexpr (kVectorLanes > 1) {
    if (end >= kVectorLanes * Format::kBytes) return ReduceVectors<Format, Op>(args, end);
  }
  ReduceElements<Format, Op>(args, 0, end);
}

template <typename Format, size_t kParts = 1>
ReduceKernel FindFloatKernel(ReduceOp op) {
  using enum ReduceOp;
  if (op == kSum) return InStandardMode<Reduce<Format, Sum, kParts>>;
  if (op == kAvg) return InStandardMode<Reduce<Format, Average, kParts>>;
  if (op == kPremulSum) return InStandardMode<Reduce<Format, PremulSum, kParts>>;
  if constexpr (kParts == 1) {
    if (op == kProduct) return InStandardMode<Reduce<Format, Product, 1>>;
    if (op == kMin) return InStandardMode<Reduce<Format, Minimum, 1>>;
    if (op == kMax) return InStandardMode<Reduce<Format, Maximum, 1>>;
  }
  return nullptr;
}

template <typename T>
ReduceKernel FindIntegerKernel(ReduceOp op) {
  using enum ReduceOp;
  using Wrapping = NativeFormat<std::make_unsigned_t<T>>;
  if (op == kSum) return Reduce<Wrapping, Sum, 1>;
  if (op == kProduct) return Reduce<Wrapping, Product, 1>;
  if (op == kMin) return Reduce<NativeFormat<T>, Minimum, 1>;
  if (op == kMax) return Reduce<NativeFormat<T>, Maximum, 1>;
  if (op == kBitAnd) return Reduce<NativeFormat<uint8_t>, BitAnd, sizeof(T)>;
  if (op == kBitOr) return Reduce<NativeFormat<uint8_t>, BitOr, sizeof(T)>;
  if (op == kBitXor) return Reduce<NativeFormat<uint8_t>, BitXor, sizeof(T)>;
  return nullptr;
}

ReduceKernel FindBoolKernel(ReduceOp op) {
  using enum ReduceOp;
  if (op == kSum || op == kMax || op == kBitOr) return Reduce<BoolFormat, BitOr, 1>;
  if (op == kProduct || op == kMin || op == kBitAnd) return Reduce<BoolFormat, BitAnd, 1>;
  if (op == kBitXor) return Reduce<BoolFormat, BitXor, 1>;
  return nullptr;
}

// Single vectors, in which every format keeps the elements' order. The one factor is the divisor.
template <typename From, typename To, typename D>
HWY_INLINE size_t ConvertVectors(D d, const ReduceArgs& args, size_t i) {
  const std::byte* const source = args.sources[0];
  std::byte* const destination = args.destination;
  const size_t count = args.count;
  const auto divisor = static_cast<hn::TFromD<D>>(args.factors[0]);
  for (; i + kLanes<D> <= count; i += kLanes<D>) {
    hn::Vec<D> block[1] = {From::template Load<1>(d, source + i * From::kBytes, 0)};
    if (divisor != 1) block[0] = hn::Div(block[0], hn::Set(d, divisor));
    To::Store(d, block, destination + i * To::kBytes);
  }
  return i;
}

template <typename From, typename To>
void ConvertAll(const ReduceArgs& args) {
  const size_t done = ConvertVectors<From, To>(hn::ScalableTag<typename From::Lane>(), args, 0);
  ConvertVectors<From, To>(hn::CappedTag<typename From::Lane, 1>(), args, done);
}

ReduceKernel FindConversion(DType from, DType to) {
  using enum DType;
  using Float32 = NativeFormat<float>;
  using Float64 = NativeFormat<double>;
  if (from == kFloat16) return InStandardMode<ConvertAll<Float16Format, Float32>>;
  if (from == kBFloat16) return InStandardMode<ConvertAll<BFloat16Format, Float32>>;
  if (to == kFloat16) return InStandardMode<ConvertAll<Float32, Float16Format>>;
  if (to == kBFloat16) return InStandardMode<ConvertAll<Float32, BFloat16Format>>;
  if (to == kFloat32 || to == kComplex64) return InStandardMode<ConvertAll<Float32, Float32>>;
  return InStandardMode<ConvertAll<Float64, Float64>>;
}

ReduceKernel FindVectorKernel(DType dtype, ReduceOp op) {
  using enum DType;
  if (dtype == kFloat32) return FindFloatKernel<NativeFormat<float>>(op);
  if (dtype == kFloat64) return FindFloatKernel<NativeFormat<double>>(op);
  if (dtype == kFloat16) return FindFloatKernel<Float16Format>(op);
  if (dtype == kBFloat16) return FindFloatKernel<BFloat16Format>(op);
  if (dtype == kComplex32) return FindFloatKernel<Float16Format, 2>(op);
  if (dtype == kComplex64) return FindFloatKernel<NativeFormat<float>, 2>(op);
  if (dtype == kComplex128) return FindFloatKernel<NativeFormat<double>, 2>(op);
  if (dtype == kBool) return FindBoolKernel(op);
  if (dtype == kInt8) return FindIntegerKernel<int8_t>(op);
  if (dtype == kUint8) return FindIntegerKernel<uint8_t>(op);
  if (dtype == kInt16) return FindIntegerKernel<int16_t>(op);
  if (dtype == kUint16) return FindIntegerKernel<uint16_t>(op);
  if (dtype == kInt32) return FindIntegerKernel<int32_t>(op);
  if (dtype == kUint32) return FindIntegerKernel<uint32_t>(op);
  if (dtype == kInt64) return FindIntegerKernel<int64_t>(op);
  if (dtype == kUint64) return FindIntegerKernel<uint64_t>(op);
  return nullptr;
}

}  // namespace
}  // namespace shoal::reduce_internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal {
namespace reduce_internal {

HWY_EXPORT(FindVectorKernel);
HWY_EXPORT(FindConversion);

static void RunConversion(DType from, DType to, const ReduceArgs& args) {
  HWY_DYNAMIC_DISPATCH(FindConversion)(from, to)(args);
}

static ReduceKernel FindKernel(DType dtype, ReduceOp op) {
  const ReduceKernel kernel = HWY_DYNAMIC_DISPATCH(FindVectorKernel)(dtype, op);
  return kernel != nullptr ? kernel : FindScalarKernel(dtype, op);
}

}  // namespace reduce_internal

ReduceKernel FindReduceKernel(DType dtype, ReduceOp op) {
  return reduce_internal::FindKernel(dtype, op);
}

void Convert(DType from, const std::byte* source, DType to, std::byte* destination, size_t count,
             int divisor) {
  const double factor = divisor;
  const size_t parts = to == DType::kComplex64 || to == DType::kComplex128 ? 2 : 1;
  reduce_internal::RunConversion(from, to, {&source, &factor, 1, count * parts, destination});
}

}  // namespace shoal
#endif  // HWY_ONCE
