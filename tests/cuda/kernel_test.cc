// The IPC kernel's source, with every block of every rank running at once on CPU threads.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "tests/cc/ranks.h"
#include "tests/cuda/cpu_kernel.h"

namespace shoal::testing {
namespace {

using cuda_ipc::Algorithm;
using cuda_ipc::Arguments;
using cuda_ipc::Format;
using Bytes = std::vector<unsigned char>;

constexpr int kBlocks = 2;
constexpr int kThreads = 3;
constexpr unsigned char kGuard = 0xa5;

size_t Width(Format format) { return format == Format::kFloat32 ? 4 : 2; }

// By arithmetic, so as to share nothing with the kernel's work on bits.
float Round(float value, Format format) {
  if (format == Format::kFloat32 || value == 0) return value;
  const int exponent = std::max(std::ilogb(value), format == Format::kFloat16 ? -14 : -126);
  const float step = std::ldexp(1.0F, exponent - (format == Format::kFloat16 ? 10 : 7));
  return std::nearbyint(value / step) * step;
}

Bytes Encode(const std::vector<float>& values, Format format) {
  Bytes bytes;
  for (const float value : values) {
    auto bits = std::bit_cast<uint32_t>(value);
    if (format == Format::kBFloat16) bits >>= 16;
    if (format == Format::kFloat16) bits = std::bit_cast<uint16_t>(static_cast<_Float16>(value));
    for (size_t byte = 0; byte < Width(format); ++byte) bytes.push_back(bits >> (8 * byte));
  }
  return bytes;
}

std::vector<float> Values(int rank, int call, size_t count, Format format) {
  std::mt19937 random(rank * 1000 + call);
  std::vector<float> values(count);
  for (float& value : values) {
    value = Round(
        std::ldexp(std::normal_distribution<float>()(random), -static_cast<int>(random() % 12)),
        format);
  }
  return values;
}

class Ranks {
 public:
  explicit Ranks(int size) : reports_(size), size_(size) {
    for (int rank = 0; rank < size; ++rank)
      memory_.push_back(std::make_unique<cuda_ipc::RankMemory>());
  }

  // Returns the output. The buffers begin `offset` bytes past a pack, and a reduction is in place.
  Bytes Run(int rank, Arguments arguments, const Bytes& input, size_t offset) {
    const size_t parts = arguments.algorithm == Algorithm::kGather ? size_ : 1;
    Bytes memory(offset + parts * input.size() + 16, kGuard);
    unsigned char* const first = memory.data() + offset;
    for (int peer = 0; peer < size_; ++peer) {
      arguments.ranks[peer] = memory_[peer].get();
      arguments.outputs[peer] = first + peer % parts * input.size();
    }
    arguments.input = arguments.outputs[rank];
    std::ranges::copy(input, arguments.outputs[rank]);
    arguments.report = &reports_[rank];
    arguments.bytes = input.size();
    arguments.rank = rank;
    arguments.size = size_;
    RunThreads(kBlocks, [&](int block) { CpuBlock(block, kBlocks, kThreads).Run(arguments); });
    EXPECT_EQ(std::count(memory.data(), first, kGuard) +
                  std::count(memory.end() - 16, memory.end(), kGuard),
              offset + 16);
    return {first, first + parts * input.size()};
  }

  cuda_ipc::Report& report(int rank) { return reports_[rank]; }

 private:
  std::vector<std::unique_ptr<cuda_ipc::RankMemory>> memory_;
  std::vector<cuda_ipc::Report> reports_;
  int size_;
};

Bytes Expected(const Arguments& a, int size, size_t count) {
  std::vector<float> all;
  std::vector<float> sum = Values(0, a.call, count, a.format);
  for (int rank = 0; rank < size; ++rank) {
    const std::vector<float> values = Values(rank, a.call, count, a.format);
    all.insert(all.end(), values.begin(), values.end());
    if (rank > 0) std::ranges::transform(sum, values, sum.begin(), std::plus());
  }
  for (float& value : sum) value = Round(a.average ? value / size : value, a.format);
  return Encode(a.algorithm == Algorithm::kGather ? all : sum, a.format);
}

// Nothing but the kernel keeps the ranks in step from one call to the next.
TEST(Kernel, IsExactForEveryAlgorithmFormatSizeAndAlignment) {
  for (const int size : {1, 2, 3, 8}) {
    Ranks ranks(size);
    RunThreads(size, [&](int rank) {
      Arguments a = {.timeout_ns = UINT64_MAX};
      for (const size_t count : {1, 8, 9, 403}) {
        for (const Format format : {Format::kFloat32, Format::kFloat16, Format::kBFloat16}) {
          for (const auto algorithm :
               {Algorithm::kOneStep, Algorithm::kTwoStep, Algorithm::kGather}) {
            ++a.call;
            a.algorithm = algorithm;
            a.format = format;
            a.average = (a.call + count) % 2 == 0;
            const Bytes input = Encode(Values(rank, a.call, count, format), format);
            EXPECT_EQ(ranks.Run(rank, a, input, (rank + a.call) % 2 * Width(format)),
                      Expected(a, size, count))
                << size << " ranks, call " << a.call;
          }
        }
      }
    });
  }
}

TEST(Kernel, KeepsNanAndNegativeZeroInBFloat16) {
  Ranks ranks(2);
  RunThreads(2, [&](int rank) {
    const Arguments a = {.call = 1, .timeout_ns = UINT64_MAX, .format = Format::kBFloat16};
    const Bytes nan_and_zero = {0xff, 0x7f, 0x00, 0x80};
    EXPECT_EQ(ranks.Run(rank, a, nan_and_zero, 0), Bytes({0xc0, 0x7f, 0x00, 0x80}));
  });
}

TEST(Kernel, GivesUpAtItsDeadlineOrAnAbortAndThenSignalsNoMore) {
  for (const bool aborted : {false, true}) {
    Ranks ranks(3);
    const Bytes input(100, 1);
    const Bytes nan(100, 0xff);
    RunThreads(2, [&](int rank) {
      ranks.report(rank).abort = aborted;
      Arguments a = {.call = 1,
                     .timeout_ns = aborted ? UINT64_MAX : 1'000'000,
                     .algorithm = Algorithm::kTwoStep};
      EXPECT_EQ(ranks.Run(rank, a, input, 0), nan);
      EXPECT_EQ(ranks.report(rank).late[2], 1);
      EXPECT_EQ(ranks.report(rank).late[rank], 0);
      a.call = 2;
      a.timeout_ns = UINT64_MAX;
      EXPECT_EQ(ranks.Run(rank, a, input, 0), nan);
    });
    // The late rank must not take the others' later calls for their second step.
    const Arguments late = {.call = 1, .timeout_ns = 1'000'000, .algorithm = Algorithm::kTwoStep};
    EXPECT_EQ(ranks.Run(2, late, input, 0), nan);
  }
}

}  // namespace
}  // namespace shoal::testing
