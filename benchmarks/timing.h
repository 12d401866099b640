// The one timing loop of every C++ contender, so that none is measured differently.

#ifndef SHOAL_BENCHMARKS_TIMING_H_
#define SHOAL_BENCHMARKS_TIMING_H_

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shoal::benchmarks {

using Floats = std::span<float>;

// Ordinary heap memory, aligned as torch aligns it.
inline std::shared_ptr<float> HeapFloats(size_t count) {
  return {static_cast<float*>(std::aligned_alloc(64, count * sizeof(float) / 64 * 64 + 64)),
          std::free};
}

inline void Require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", what);
  std::exit(1);
}

// Microseconds a call: the median over batches of the slowest rank's mean.
template <typename Contender, typename Reset, typename Call>
double Time(Contender& contender, size_t bytes, Reset reset, Call call) {
  const int calls =
      static_cast<int>(std::clamp<size_t>((size_t{16} << 20) / (bytes + 16384), 2, 1000));
  std::array<double, 6> batches = {};
  for (double& took : batches) {
    reset();
    contender.Max(0);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call();
    const std::chrono::duration<double, std::micro> all = std::chrono::steady_clock::now() - start;
    took = contender.Max(all.count() / calls);
  }
  std::sort(batches.begin() + 1, batches.end());  // The first is the warm-up.
  return batches[batches.size() / 2];
}

// For each size in `arguments` (one rank's float32 input, in bytes), checks the results and prints
// "operation bytes microseconds". A Contender has rank(), size(), Allocate(count),
// AllReduce(Floats), AllGather(Floats, Floats), and Max(double), which is also a barrier.
template <typename Contender>
void Measure(Contender& contender, std::span<char*> arguments) {
  const int rank = contender.rank();
  const int size = contender.size();
  const auto value = [](size_t index, int of) { return static_cast<float>(index % 251 + of); };
  for (const char* argument : arguments) {
    const size_t bytes = std::stoull(argument);
    const size_t count = bytes / sizeof(float);
    const std::shared_ptr<float> own_memory = contender.Allocate(count);
    const std::shared_ptr<float> all_memory = contender.Allocate(count * size);
    const Floats own(own_memory.get(), count);
    const Floats all(all_memory.get(), count * size);
    const auto reset = [&] {
      for (size_t i = 0; i < count; ++i) own[i] = value(i, rank);
    };

    reset();
    contender.AllGather(own, all);
    contender.AllReduce(own);
    for (size_t i = 0; i < count; ++i) {
      float sum = 0;
      for (int peer = 0; peer < size; ++peer) {
        Require(all[peer * count + i] == value(i, peer), "all_gather is wrong");
        sum += value(i, peer);
      }
      Require(own[i] == sum, "all_reduce is wrong");
    }

    const double reduce = Time(contender, bytes, reset, [&] { contender.AllReduce(own); });
    const double gather = Time(contender, bytes, [] {}, [&] { contender.AllGather(own, all); });
    if (rank == 0)
      std::printf("all_reduce %zu %.3f\nall_gather %zu %.3f\n", bytes, reduce, bytes, gather);
  }
  std::fflush(stdout);
}

}  // namespace shoal::benchmarks

#endif  // SHOAL_BENCHMARKS_TIMING_H_
