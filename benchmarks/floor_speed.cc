// Two bare processes that copy through shared memory, with no checks and no timeouts: what the
// machine gives to plain code. They have only all_reduce and all_gather.
// usage: floor_speed private|shared LARGEST_PART_BYTES FOLDER

#include <sys/mman.h>

#include <atomic>
#include <string>

#include "benchmarks/contender.h"
#include "benchmarks/forked_ranks.h"

namespace shoal::benchmarks {
namespace {

constexpr size_t kChunk = 32768;  // Floats.

struct alignas(128) Side {
  std::atomic<uint64_t> step;
  alignas(128) std::array<std::array<float, kChunk>, 2> slots;
  double value;
};

template <typename T>
T* MapShared(size_t count) {
  void* memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Require(memory != MAP_FAILED, "out of memory");
  return static_cast<T*>(memory);
}

#ifdef __x86_64__
[[gnu::target_clones("avx512f", "avx2", "default")]]
#endif
void Add(float* __restrict sum, const float* __restrict other, size_t count) {
  for (size_t i = 0; i < count; ++i) sum[i] += other[i];
}

class Floor {
 public:
  // With `heaps`, each rank's two buffers lie at the same offsets in its own half of it.
  Floor(int rank, Side* sides, float* heaps, size_t heap_count)
      : rank_(rank),
        own_(sides[rank]),
        peer_(sides[1 - rank]),
        heap_(heaps == nullptr ? nullptr : heaps + rank * heap_count),
        heap_count_(heap_count),
        to_peer_(static_cast<ptrdiff_t>(heap_count) * (rank == 0 ? 1 : -1)) {}

  int rank() const { return rank_; }
  static int size() { return 2; }

  std::shared_ptr<float> Allocate(size_t count) {
    if (heap_ == nullptr) return HeapFloats(count);
    Require(count <= heap_count_ / 2, "a size is larger than was announced");
    return {heap_ + allocations_++ % 2 * (heap_count_ / 2), [](float*) {}};
  }

  void Run(Op op, Floats input, Floats output) {
    Require(op == Op::kAllReduce || op == Op::kAllGather, "the floor lacks this operation");
    op == Op::kAllReduce ? AllReduce(output) : AllGather(input, output);
  }

  void AllReduce(Floats values) {
    if (heap_ == nullptr) {
      return Stage(values,
                   [&](size_t at, const float* theirs, size_t n) { Add(&values[at], theirs, n); });
    }
    const std::array halves = {values.first(values.size() / 2), values.subspan(values.size() / 2)};
    Meet();
    Add(halves[rank_].data(), halves[rank_].data() + to_peer_, halves[rank_].size());
    Meet();
    std::copy_n(halves[1 - rank_].data() + to_peer_, halves[1 - rank_].size(),
                halves[1 - rank_].data());
    Meet();
  }

  void AllGather(Floats own, Floats all) {
    const auto take = [&](size_t at, const float* theirs, size_t n) {
      std::copy_n(&own[at], n, &all[rank_ * own.size() + at]);
      std::copy_n(theirs, n, &all[(1 - rank_) * own.size() + at]);
    };
    if (heap_ == nullptr) return Stage(own, take);
    Meet();
    take(0, own.data() + to_peer_, own.size());
    Meet();
  }

  double Max(double value) {
    own_.value = value;
    Meet();
    value = std::max(value, peer_.value);
    Meet();
    return value;
  }

 private:
  void Meet() {
    own_.step.store(++step_, std::memory_order_release);
    while (peer_.step.load(std::memory_order_acquire) < step_) {
    }
  }

  template <typename Take>
  void Stage(Floats own, Take take) {
    for (size_t at = 0; at < own.size(); at += kChunk) {
      const size_t count = std::min(kChunk, own.size() - at);
      const size_t slot = step_ % 2;
      std::copy_n(&own[at], count, own_.slots[slot].data());
      Meet();
      take(at, peer_.slots[slot].data(), count);
    }
  }

  int rank_;
  Side& own_;
  Side& peer_;
  float* heap_;
  size_t heap_count_;
  ptrdiff_t to_peer_;
  size_t allocations_ = 0;
  uint64_t step_ = 0;
};

int Main(std::span<char*> arguments) {
  Require(arguments.size() == 4, "usage: floor_speed private|shared LARGEST_PART_BYTES FOLDER");
  const size_t heap_count = 4 * (std::stoull(arguments[2]) / 64 * 16 + 16);
  auto* sides = MapShared<Side>(2);
  float* heaps = std::string(arguments[1]) == "shared" ? MapShared<float>(2 * heap_count) : nullptr;
  return ForkRanks(2, [&](int rank) {
    Floor contender(rank, sides, heaps, heap_count);
    Measurement(contender).Serve(arguments[3]);
  });
}

}  // namespace
}  // namespace shoal::benchmarks

int main(int argc, char** argv) { return shoal::benchmarks::Main({argv, argv + argc}); }
