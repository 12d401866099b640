// The one timing loop of every C++ benchmark, so that no contender is measured differently.

#ifndef SHOAL_BENCHMARKS_TIMING_H_
#define SHOAL_BENCHMARKS_TIMING_H_

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <type_traits>

namespace shoal::benchmarks {

inline void Require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", what);
  std::exit(1);
}

// The slowest rank's mean time for `call`, in microseconds. All ranks must call this. `max(x)`
// returns the largest of the ranks' values, and so is a barrier too. If there is a `prepare`, it
// runs before every call, and is not timed.
template <typename Max, typename Call, typename Prepare = std::nullptr_t>
double MeanMicroseconds(Max max, int calls, Call call, Prepare prepare = nullptr) {
  constexpr bool kPrepares = !std::is_null_pointer_v<Prepare>;
  std::chrono::duration<double, std::micro> took{0};
  for (int done = 0; done < calls;) {
    if constexpr (kPrepares) prepare();
    max(0);
    const int until = kPrepares ? done + 1 : calls;
    const auto start = std::chrono::steady_clock::now();
    for (; done < until; ++done) call();
    took += std::chrono::steady_clock::now() - start;
  }
  return max(took.count() / calls);
}

}  // namespace shoal::benchmarks

#endif  // SHOAL_BENCHMARKS_TIMING_H_
