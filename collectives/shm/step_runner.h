// Does the copying and reducing that a rank has between two steps.
//
// That work is a reduction and some copies, each over offsets that count from 0. They depend on
// each other only at the same offset, where the reduction must come first and the copies must keep
// their order. So the offsets can be shared among threads, and no element's arithmetic changes.

#ifndef SHOAL_COLLECTIVES_SHM_STEP_RUNNER_H_
#define SHOAL_COLLECTIVES_SHM_STEP_RUNNER_H_

#include <algorithm>
#include <array>
#include <cstddef>

#include "collectives/call.h"
#include "collectives/executor.h"
#include "collectives/group/layout.h"
#include "collectives/shm/copy.h"
#include "collectives/shm/tuning.h"

namespace shoal::shm {

// One thing after another, on this thread. A small call is inlined into straight code with this.
struct PlainRunner {
  // `reduce(offset, bytes)` does a part of the reduction. `for_each_copy(visit)` calls `visit` with
  // each Copy. Nothing is longer than `length`.
  template <typename Reduce, typename ForEachCopy>
  static void Run(size_t /*length*/, size_t reduced_bytes, const Reduce& reduce,
                  const ForEachCopy& for_each_copy) {
    if (reduced_bytes > 0) reduce(0, reduced_bytes);
    for_each_copy([](const Copy& copy) { copy.Run(); });
  }
};

inline constexpr auto kNoReduction = [](size_t /*offset*/, size_t /*bytes*/) {};

// The same, on several threads and with the copies interleaved, where that pays.
class StepRunner {
 public:
  // More than one thread needs the call's executor.
  StepRunner(const Call& call, const Tuning& tuning, int threads)
      : call_(call),
        tuning_(tuning),
        threads_(threads),
        interleaves_(call.longest() >= tuning.interleave_from_bytes),
        from_memory_(interleaves_ && tuning.Streams(call)) {}

  bool interleaves() const { return interleaves_; }
  bool is_plain() const { return threads_ == 1 && !interleaves_; }

  // For each turn of a reduction, with this rank's operand.
  void Prefetch(absl::Span<const std::byte> operand, size_t offset, size_t bytes) const {
    if (from_memory_) PrefetchAhead(operand.subspan(offset), bytes);
  }

  template <typename Reduce, typename ForEachCopy>
  [[gnu::noinline]] void Run(size_t length, size_t reduced_bytes, const Reduce& reduce,
                             const ForEachCopy& for_each_copy) const {
    if (is_plain()) return PlainRunner::Run(length, reduced_bytes, reduce, for_each_copy);
    const size_t tasks =
        std::clamp<size_t>(length * call_.size() / tuning_.task_bytes, 1, threads_);
    const size_t share = RoundUp((length + tasks - 1) / tasks, kCacheLine);
    const auto run = [&](int task) {
      const size_t begin = task * share;
      RunShare(
          std::min(share, reduced_bytes - std::min(begin, reduced_bytes)),
          [&](size_t offset, size_t bytes) { reduce(begin + offset, bytes); },
          [&](const auto& visit) {
            for_each_copy([&](const Copy& copy) { visit(copy.Part(begin, share)); });
          });
    };
    tasks == 1 ? run(0) : call_.collective().executor->ParallelFor(static_cast<int>(tasks), run);
  }

 private:
  template <typename Reduce, typename ForEachCopy>
  void RunShare(size_t reduced_bytes, const Reduce& reduce,
                const ForEachCopy& for_each_copy) const {
    std::array<Copy, kMostInterleavedCopies> copies;
    size_t count = 0;
    if (interleaves_) {
      for_each_copy([&](const Copy& copy) {
        if (copy.to.empty() || copy.to.data() == copy.from) return;
        if (count < copies.size()) copies[count] = copy;
        ++count;
      });
    }
    if (count + (reduced_bytes > 0 ? 1 : 0) > 1 && count <= copies.size()) {
      // With a root, data that is in cache moves faster without prefetching.
      const Turns turns = {.reduction_bytes = tuning_.reduction_turn_bytes * (from_memory_ ? 1 : 2),
                           .prefetches = from_memory_ || !call_.traits().rooted()};
      return Interleave(turns, reduced_bytes, reduce, {copies.data(), count});
    }
    PlainRunner::Run(0, reduced_bytes, reduce, for_each_copy);
  }

  const Call& call_;
  const Tuning& tuning_;
  const int threads_;
  const bool interleaves_;
  const bool from_memory_;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_STEP_RUNNER_H_
