// How each dtype gets from memory into vectors and back. A format has:
//
//   Lane                   the type that it is computed in;
//   kBytes                 the size of an element in memory;
//   Load<kVectors>(d, p, i)  vector i of the block of kVectors vectors at p;
//   Store(d, block, p)     the inverse, for the whole block.
//
// The order of elements within a block is the format's own affair. No pointer need be aligned.

// Highway's include guard, which lets the file in once for each target.
#if defined(SHOAL_COLLECTIVES_REDUCE_FORMATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_COLLECTIVES_REDUCE_FORMATS_INL_H_
#undef SHOAL_COLLECTIVES_REDUCE_FORMATS_INL_H_
#else
#define SHOAL_COLLECTIVES_REDUCE_FORMATS_INL_H_
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "collectives/reduce/small_float.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::reduce_internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Exact, since the targets whose width is unknown at compile time are disabled.
template <typename D>
constexpr size_t kLanes = hn::MaxLanes(D());

// Vector `i` of those at `from`. Highway's own loads expect a pointer aligned to the lane.
template <typename D>
HWY_INLINE hn::Vec<D> LoadVector(D d, const std::byte* from, size_t i) {
  from += i * kLanes<D> * sizeof(hn::TFromD<D>);
  if constexpr (kLanes<D> == 1) {
    hn::TFromD<D> lane;
    std::memcpy(&lane, from, sizeof lane);
    return hn::Set(d, lane);
  } else {
    const hn::Repartition<uint8_t, D> bytes;
    return hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
  }
}

template <typename D>
HWY_INLINE void StoreVector(D /*d*/, hn::Vec<D> v, std::byte* to, size_t i) {
  to += i * kLanes<D> * sizeof(hn::TFromD<D>);
  if constexpr (kLanes<D> == 1) {
    const hn::TFromD<D> lane = hn::GetLane(v);
    std::memcpy(to, &lane, sizeof lane);
  } else {
    const hn::Repartition<uint8_t, D> bytes;
    hn::StoreU(hn::BitCast(bytes, v), bytes, reinterpret_cast<uint8_t*>(to));
  }
}

// Which NaN an instruction returns depends on the CPU, and on the order that the compiler happened
// to give its operands. So all are replaced by one.
template <typename D>
HWY_INLINE hn::Vec<D> WithOneNan(D d, hn::Vec<D> v) {
  using T = hn::TFromD<D>;
  if constexpr (hwy::IsFloat<T>()) {
    return hn::IfThenElse(hn::IsNaN(v), hn::Set(d, std::numeric_limits<T>::quiet_NaN()), v);
  } else {
    return v;
  }
}

// A type that the CPU computes in.
template <typename T>
struct NativeFormat {
  using Lane = T;
  static constexpr size_t kBytes = sizeof(T);

  template <size_t kVectors, typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const std::byte* from, size_t i) {
    return LoadVector(d, from, i);
  }

  template <typename D, size_t kVectors>
  static HWY_INLINE void Store(D d, const hn::Vec<D> (&block)[kVectors], std::byte* to) {
    HWY_UNROLL(4)
    for (size_t i = 0; i < kVectors; ++i) StoreVector(d, WithOneNan(d, block[i]), to, i);
  }
};

// Any byte but zero is true.
struct BoolFormat : NativeFormat<uint8_t> {
  template <size_t kVectors, typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const std::byte* from, size_t i) {
    return hn::Min(LoadVector(d, from, i), hn::Set(d, 1));
  }
};

// Highway's conversions are the CPU's, but its scalar stand-ins mishandle rounding and infinity.
struct Float16Format {
  using Lane = float;
  static constexpr size_t kBytes = 2;

  template <size_t kVectors, typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const std::byte* from, size_t i) {
    const auto bits = LoadVector(hn::Rebind<uint16_t, D>(), from, i);
#if HWY_TARGET == HWY_SCALAR
    return hn::Set(d, Float16::Widen(hn::GetLane(bits)));
#else
    return hn::PromoteTo(d, hn::Vec<hn::Rebind<hwy::float16_t, D>>{bits.raw});
#endif
  }

  template <typename D, size_t kVectors>
  static HWY_INLINE void Store(D d, const hn::Vec<D> (&block)[kVectors], std::byte* to) {
    const hn::Rebind<uint16_t, D> d16;
    HWY_UNROLL(4)
    for (size_t i = 0; i < kVectors; ++i) {
      const auto value = WithOneNan(d, block[i]);
#if HWY_TARGET == HWY_SCALAR
      StoreVector(d16, hn::Set(d16, Float16::Narrow(hn::GetLane(value))), to, i);
#else
      const auto narrow = hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), value);
      StoreVector(d16, hn::Vec<decltype(d16)>{narrow.raw}, to, i);
#endif
    }
  }
};

// A bfloat16 is the upper half of a float32. Long blocks are split into the even and the odd
// elements, which takes no shuffle, and are rounded two to a lane.
struct BFloat16Format {
  using Lane = float;
  static constexpr size_t kBytes = 2;

  template <size_t kVectors, typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const std::byte* from, size_t i) {
    const hn::RebindToUnsigned<D> d32;
    if constexpr (kVectors % 2 == 0 && kLanes<D> > 1) {
      const auto pairs = LoadVector(d32, from, i / 2);
      return hn::BitCast(
          d, i % 2 == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(d32, 0xffff0000)));
    } else {
      const auto bits = LoadVector(hn::Rebind<uint16_t, D>(), from, i);
      return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(d32, bits)));
    }
  }

  template <typename D, size_t kVectors>
  static HWY_INLINE void Store(D d, const hn::Vec<D> (&block)[kVectors], std::byte* to) {
    if constexpr (kVectors % 2 == 0 && kLanes<D> > 1) {
      const hn::Repartition<uint16_t, D> d16;
      HWY_UNROLL(2)
      for (size_t i = 0; i < kVectors / 2; ++i) {
        StoreVector(d16, RoundPair(d16, block[2 * i], block[2 * i + 1]), to, i);
      }
    } else {
      const hn::RebindToUnsigned<D> d32;
      const hn::Rebind<uint16_t, D> d16;
      for (size_t i = 0; i < kVectors; ++i) {
        const auto bits = hn::BitCast(d32, WithOneNan(d, block[i]));
        const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d32, 1));
        const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(d32, 0x7fff)));
        StoreVector(d16, hn::DemoteTo(d16, hn::BitCast(hn::RebindToSigned<D>(), rounded)), to, i);
      }
    }
  }

 private:
  // A NaN here has its payload in its upper half, because every operand's has.
  template <typename D16, typename V>
  static HWY_INLINE hn::Vec<D16> RoundPair(D16 d16, V even, V odd) {
    const hn::Repartition<uint32_t, D16> d32;
    const hn::RebindToSigned<D16> signed16;
    const auto upper = hn::OddEven(hn::BitCast(d16, odd),
                                   hn::BitCast(d16, hn::ShiftRight<16>(hn::BitCast(d32, even))));
    const auto lower = hn::OddEven(hn::BitCast(d16, hn::ShiftLeft<16>(hn::BitCast(d32, odd))),
                                   hn::BitCast(d16, even));
    // The carry out of lower + 0x7fff + (upper & 1) is the top bit of half that sum.
    const auto bias = hn::OrAnd(hn::Set(d16, 0x7ffe), upper, hn::Set(d16, 1));
    const auto rounded = hn::Add(upper, hn::ShiftRight<15>(hn::AverageRound(lower, bias)));
    const auto magnitude = hn::BitCast(signed16, hn::And(upper, hn::Set(d16, 0x7fff)));
    const auto is_nan = hn::RebindMask(d16, hn::Gt(magnitude, hn::Set(signed16, 0x7f80)));
    return hn::IfThenElse(is_nan, hn::Set(d16, 0x7fc0), rounded);
  }
};

}  // namespace shoal::reduce_internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHOAL_COLLECTIVES_REDUCE_FORMATS_INL_H_
