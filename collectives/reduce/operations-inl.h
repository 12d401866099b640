// The reductions on vectors. Each computes Finish(Combine(Combine(Prepare(a), Prepare(b)), ...)).

// Highway's include guard, which lets the file in once for each target.
#if defined(SHOAL_COLLECTIVES_REDUCE_OPERATIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_COLLECTIVES_REDUCE_OPERATIONS_INL_H_
#undef SHOAL_COLLECTIVES_REDUCE_OPERATIONS_INL_H_
#else
#define SHOAL_COLLECTIVES_REDUCE_OPERATIONS_INL_H_
#endif

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::reduce_internal::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

struct Operation {
  template <typename D, typename V>
  static HWY_INLINE V Prepare(D /*d*/, V v, const double* /*factors*/, size_t /*source*/) {
    return v;
  }

  template <typename D, typename V>
  static HWY_INLINE V Finish(D /*d*/, V v, size_t /*source_count*/) {
    return v;
  }
};

struct Sum : Operation {
  template <typename D, typename V>
  static HWY_INLINE V Combine(D /*d*/, V a, V b) {
    return hn::Add(a, b);
  }
};

struct Average : Sum {
  template <typename D, typename V>
  static HWY_INLINE V Finish(D d, V v, size_t source_count) {
    return hn::Div(v, hn::Set(d, static_cast<hn::TFromD<D>>(static_cast<int64_t>(source_count))));
  }
};

struct PremulSum : Sum {
  template <typename D, typename V>
  static HWY_INLINE V Prepare(D d, V v, const double* factors, size_t source) {
    using T = hn::TFromD<D>;
    // BFloat16Format relies on no NaN having a payload in its lower half.
    const auto factor = static_cast<T>(factors[source]);
    return hn::Mul(v,
                   hn::Set(d, std::isnan(factor) ? std::numeric_limits<T>::quiet_NaN() : factor));
  }
};

struct Product : Operation {
  template <typename D, typename V>
  static HWY_INLINE V Combine(D d, V a, V b) {
    using T = hn::TFromD<D>;
    if constexpr (!hwy::IsFloat<T>() && hn::MaxLanes(D()) == 1) {
      return hn::Set(d, static_cast<T>(uint64_t{hn::GetLane(a)} * hn::GetLane(b)));
    } else if constexpr (sizeof(T) == 1) {
      // Bytes have no multiply. The low byte of a 16-bit product is that of the low bytes.
      const hn::RepartitionToWide<D> d16;
      const auto x = hn::BitCast(d16, a);
      const auto y = hn::BitCast(d16, b);
      const auto odd = hn::ShiftLeft<8>(hn::Mul(hn::ShiftRight<8>(x), hn::ShiftRight<8>(y)));
      return hn::BitCast(d, hn::OrAnd(odd, hn::Mul(x, y), hn::Set(d16, 0xff)));
    } else {
      return hn::Mul(a, b);
    }
  }
};

struct Minimum : Operation {
  template <typename D, typename V>
  static HWY_INLINE V Combine(D /*d*/, V a, V b) {
    if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
      // Where neither is less, the union of their bits is NaN if either is, and -0 if either is.
      return hn::IfThenElse(hn::Lt(a, b), a, hn::IfThenElse(hn::Lt(b, a), b, hn::Or(a, b)));
    } else {
      return hn::Min(a, b);
    }
  }
};

struct Maximum : Operation {
  template <typename D, typename V>
  static HWY_INLINE V Combine(D d, V a, V b) {
    if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
      return hn::Neg(Minimum::Combine(d, hn::Neg(a), hn::Neg(b)));
    } else {
      return hn::Max(a, b);
    }
  }
};

struct BitAnd : Operation {
  template <typename D, typename V>
  static HWY_INLINE V Combine(D /*d*/, V a, V b) {
    return hn::And(a, b);
  }
};

struct BitOr : Operation {
  template <typename D, typename V>
  static HWY_INLINE V Combine(D /*d*/, V a, V b) {
    return hn::Or(a, b);
  }
};

struct BitXor : Operation {
  template <typename D, typename V>
  static HWY_INLINE V Combine(D /*d*/, V a, V b) {
    return hn::Xor(a, b);
  }
};

}  // namespace shoal::reduce_internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // SHOAL_COLLECTIVES_REDUCE_OPERATIONS_INL_H_
