// Checks and times one library's collectives, a case at a time, as compare.py asks for them. The
// contenders of a comparison all stay alive, and sleep between their turns, so that two of them can
// be measured within milliseconds of each other on a machine whose speed drifts.

#ifndef SHOAL_BENCHMARKS_CONTENDER_H_
#define SHOAL_BENCHMARKS_CONTENDER_H_

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "benchmarks/timing.h"

namespace shoal::benchmarks {

using Floats = std::span<float>;

// The root is rank 0. In a round trip, rank 0 sends to rank 1, which sends the data back.
enum class Op {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kReduce,
  kScatter,
  kAllToAll,
  kBroadcast,
  kGather,
  kRoundTrip,
  kBarrier,
};

// Ordinary heap memory, aligned as torch aligns it.
inline std::shared_ptr<float> HeapFloats(size_t count) {
  return {static_cast<float*>(std::aligned_alloc(64, count * sizeof(float) / 64 * 64 + 64)),
          std::free};
}

// A Contender has rank(), size(), Allocate(count), Max(double) and Run(Op, input, output), which
// sums float32 values. For an operation in place, the input and the output are the same.
template <typename Contender>
class Measurement {
 public:
  explicit Measurement(Contender& contender)
      : contender_(contender), rank_(contender.rank()), size_(contender.size()) {}

  // Each rank reads lines such as "gather 6000 fresh" from the pipe `folder`/RANK until it is
  // closed. The size is that of one rank's part. Rank 0 writes the times to `folder`/times.
  void Serve(const std::string& folder) {
    std::ifstream requests(folder + "/" + std::to_string(rank_));
    std::ofstream times;
    if (rank_ == 0) times.open(folder + "/times");
    size_t bytes = 0;
    for (std::string name, inputs; requests >> name >> bytes >> inputs;) {
      const auto shape = std::ranges::find(kShapes, name, &Shape::name);
      Require(shape != kShapes.end(), "there is no such operation");
      Lay(*shape, bytes / sizeof(float));
      if (checked_.emplace(shape->op, bytes).second) Check(shape->op, bytes / sizeof(float));
      const double took = Time(*shape, bytes, inputs == "fresh");
      if (rank_ == 0) times << took << std::endl;
    }
  }

 private:
  enum Parts { kInPlace, kOne, kOnePerRank };
  struct Shape {
    std::string_view name;
    Op op;
    Parts input;
    Parts output;
    bool rooted = false;
    bool only_root_sends = false;
  };
  static constexpr std::array<Shape, 9> kShapes = {{
      {"all_reduce", Op::kAllReduce, kOne, kInPlace},
      {"all_gather", Op::kAllGather, kOne, kOnePerRank},
      {"reduce_scatter", Op::kReduceScatter, kOnePerRank, kOne},
      {"reduce", Op::kReduce, kOne, kInPlace, true},
      {"scatter", Op::kScatter, kOnePerRank, kOne, true, true},
      {"all_to_all", Op::kAllToAll, kOnePerRank, kOnePerRank},
      {"broadcast", Op::kBroadcast, kOne, kInPlace, true, true},
      {"gather", Op::kGather, kOne, kOnePerRank, true},
      {"round_trip", Op::kRoundTrip, kOne, kInPlace, false, true},
  }};

  void Lay(const Shape& shape, size_t count) {
    if (count * size_ > capacity_) {
      capacity_ = count * size_;
      for (std::shared_ptr<float>& memory : memory_) memory = contender_.Allocate(capacity_);
    }
    const auto parts = [&](Parts kind) { return kind == kOnePerRank ? size_ : 1; };
    input_ = {memory_[0].get(), count * parts(shape.input)};
    output_ = {memory_[shape.output == kInPlace ? 0 : 1].get(), count * parts(shape.output)};
  }

  static float Value(int rank, size_t index) { return static_cast<float>(index % 251 + rank); }

  // What element `i` of this rank's output from `sender` must be.
  float Expected(Op op, size_t count, int sender, size_t i) const {
    const bool own_part = op == Op::kReduceScatter || op == Op::kScatter || op == Op::kAllToAll;
    const size_t index = own_part ? rank_ * count + i : i;
    if (op != Op::kAllReduce && op != Op::kReduce && op != Op::kReduceScatter) {
      return Value(sender, index);
    }
    const int sum_of_ranks = size_ * (size_ - 1) / 2;
    return Value(0, index) * static_cast<float>(size_) + static_cast<float>(sum_of_ranks);
  }

  void Check(Op op, size_t count) {
    std::ranges::fill(output_, -1);
    for (size_t i = 0; i < input_.size(); ++i) input_[i] = Value(rank_, i);
    contender_.Run(op, input_, output_);
    if ((op == Op::kReduce || op == Op::kGather) && rank_ != 0) return;
    if (op == Op::kRoundTrip && rank_ > 1) return;
    for (int sender = 0; sender * count < output_.size(); ++sender) {
      for (size_t i = 0; i < count; ++i) {
        Require(output_[sender * count + i] == Expected(op, count, sender, i), "a result is wrong");
      }
    }
  }

  double Time(const Shape& shape, size_t bytes, bool fresh) {
    const int calls =
        static_cast<int>(std::clamp<size_t>((size_t{12} << 20) / (bytes + 8192), 2, 1000));
    const auto max = [&](double value) { return contender_.Max(value); };
    const auto write = [&] {
      if (rank_ != 0 && shape.only_root_sends) return;
      std::ranges::fill(input_, static_cast<float>(++writes_ % 251));
    };
    const auto call = [&] {
      contender_.Run(shape.op, input_, output_);
      // Otherwise a sender could run ahead, and the time would be that of overlapping calls.
      if (shape.rooted) contender_.Run(Op::kBarrier, {}, {});
    };
    const auto batch = [&] {
      return fresh ? MeanMicroseconds(max, calls, call, write) : MeanMicroseconds(max, calls, call);
    };
    write();
    batch();  // Another contender has had the caches.
    return batch();
  }

  Contender& contender_;
  const int rank_;
  const int size_;
  std::array<std::shared_ptr<float>, 2> memory_;
  size_t capacity_ = 0;
  Floats input_;
  Floats output_;
  unsigned writes_ = 0;
  std::set<std::pair<Op, size_t>> checked_;
};

}  // namespace shoal::benchmarks

#endif  // SHOAL_BENCHMARKS_CONTENDER_H_
