// Checks every kernel, on every vector target that this CPU runs, against a reference that shares
// no code with them: it rounds to a narrow float by searching the list of that format's values.

#include "collectives/reduce/reduce.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "tests/cc/reduce_reference.h"

namespace shoal {
namespace {

using testing::ByteVector;
using testing::ReferenceReduce;

std::vector<std::pair<DType, ReduceOp>> MeaningfulPairs() {
  std::vector<std::pair<DType, ReduceOp>> pairs;
  for (int d = 0; d < kDTypeCount; ++d) {
    for (int o = 0; o < kReduceOpCount; ++o) {
      const auto dtype = static_cast<DType>(d);
      const auto op = static_cast<ReduceOp>(o);
      if (testing::IsMeaningful(dtype, op)) pairs.emplace_back(dtype, op);
    }
  }
  return pairs;
}

// Any bits at all, mixed with the bytes that zeros, infinities, NaNs and values near one are
// made of.
ByteVector RandomBytes(size_t size, std::mt19937& random) {
  constexpr uint8_t kCommon[] = {0, 0, 0, 0x80, 0x7f, 0xff, 0x3f, 0x3c, 0x40, 0xbf, 0x7c, 0xf0};
  ByteVector bytes(size);
  for (std::byte& byte : bytes) {
    const uint32_t draw = random();
    byte = std::byte((draw & 0x300) != 0 ? kCommon[(draw >> 10) % sizeof kCommon] : draw & 0xff);
  }
  return bytes;
}

template <typename T>
ByteVector BytesOf(const std::vector<T>& values) {
  const auto* data = reinterpret_cast<const std::byte*>(values.data());
  return {data, data + values.size() * sizeof(T)};
}

ByteVector Reduce(DType dtype, ReduceOp op, const std::vector<ByteVector>& sources,
                  const std::vector<double>& factors = {}) {
  std::vector<const std::byte*> pointers;
  pointers.reserve(sources.size());
  for (const ByteVector& source : sources) pointers.push_back(source.data());
  ByteVector result(sources[0].size());
  FindReduceKernel(dtype, op)({pointers.data(), factors.data(), sources.size(),
                               result.size() / SizeOf(dtype), result.data()});
  return result;
}

::testing::AssertionResult Same(const std::byte* actual, const ByteVector& expected) {
  const auto at = std::mismatch(expected.begin(), expected.end(), actual);
  if (at.first == expected.end()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "byte " << at.first - expected.begin() << " of " << expected.size() << " is "
         << std::to_integer<int>(*at.second) << ", not " << std::to_integer<int>(*at.first);
}

void ExpectReference(DType dtype, ReduceOp op, const std::vector<ByteVector>& sources,
                     const std::vector<double>& factors = {}) {
  EXPECT_TRUE(Same(Reduce(dtype, op, sources, factors).data(),
                   ReferenceReduce(dtype, op, sources, factors)))
      << NameOf(dtype) << " " << NameOf(op) << " of " << sources.size();
}

class ReduceTest : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  std::mt19937 random_{7};
};

std::vector<int64_t> Targets() {
  std::vector<int64_t> targets;
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_NEON}) {
    if ((hwy::SupportedTargets() & target) != 0) targets.push_back(target);
  }
  targets.push_back(HWY_SCALAR);
  return targets;
}

INSTANTIATE_TEST_SUITE_P(Targets, ReduceTest, ::testing::ValuesIn(Targets()),
                         [](const auto& info) { return std::string(hwy::TargetName(info.param)); });

#if defined(__x86_64__) && !defined(__AVX2__)
TEST(ReduceDispatchTest, EachTargetHasItsOwnKernels) {
  std::set<ReduceKernel> kernels;
  const std::vector<int64_t> targets = Targets();
  for (const int64_t target : targets) {
    hwy::SetSupportedTargetsForTest(target);
    kernels.insert(FindReduceKernel(DType::kFloat32, ReduceOp::kSum));
  }
  hwy::SetSupportedTargetsForTest(0);
  EXPECT_EQ(kernels.size(), targets.size());
}
#endif

TEST_P(ReduceTest, HasAKernelForExactlyTheMeaningfulPairs) {
  for (int d = 0; d < kDTypeCount; ++d) {
    for (int o = 0; o < kReduceOpCount; ++o) {
      const auto dtype = static_cast<DType>(d);
      const auto op = static_cast<ReduceOp>(o);
      EXPECT_EQ(FindReduceKernel(dtype, op) != nullptr, testing::IsMeaningful(dtype, op))
          << NameOf(dtype) << " " << NameOf(op);
    }
  }
}

TEST_P(ReduceTest, MatchesTheReferenceAtAnySizeAlignmentAndAliasing) {
  const std::vector<double> factors = {0.1, -3, 1.0 / 3, 1e-3, 2, 0.7, -1.25};
  for (const auto& [dtype, op] : MeaningfulPairs()) {
    for (const size_t source_count : {1, 2, 3, 7}) {
      for (const size_t count : {0, 1, 2, 7, 15, 16, 17, 63, 64, 65, 255, 256, 257, 601}) {
        const size_t size = count * SizeOf(dtype);
        std::vector<ByteVector> values;
        std::vector<ByteVector> buffers;
        std::vector<std::byte*> pointers;
        for (size_t i = 0; i < source_count + 2; ++i) {
          const size_t offset = 1 + random_() % 64;
          pointers.push_back(buffers.emplace_back(RandomBytes(offset + size, random_)).data() +
                             offset);
          if (i < source_count) values.emplace_back(pointers[i], pointers[i] + size);
        }
        // Each destination is a source, or one of the two spare buffers.
        std::byte* const first = pointers[random_() % pointers.size()];
        std::byte* const second =
            random_() % 3 == 0 ? nullptr : pointers[random_() % pointers.size()];
        FindReduceKernel(dtype,
                         op)({pointers.data(), factors.data(), source_count, count, first, second});

        const ByteVector expected = ReferenceReduce(dtype, op, values, factors);
        for (size_t i = 0; i < pointers.size(); ++i) {
          const bool written = pointers[i] == first || pointers[i] == second;
          if (!written && i >= source_count) continue;
          ASSERT_TRUE(Same(pointers[i], written ? expected : values[i]))
              << NameOf(dtype) << " " << NameOf(op) << " of " << source_count << ", buffer " << i;
        }
      }
    }
  }
}

TEST_P(ReduceTest, TouchesNothingOutsideItsRanges) {
  const auto page = static_cast<size_t>(getpagesize());
  const size_t span = 4 * page;
  void* mapping = mmap(nullptr, span + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(mapping, MAP_FAILED);
  std::byte* const begin = static_cast<std::byte*>(mapping) + page;
  ASSERT_EQ(mprotect(begin, span, PROT_READ | PROT_WRITE), 0);
  const double factors[] = {1, 1, 1};
  for (const auto& [dtype, op] : MeaningfulPairs()) {
    for (size_t count = 0; count < 330; ++count) {
      for (std::byte* const data : {begin, begin + span - count * SizeOf(dtype)}) {
        const std::byte* const sources[] = {data, data, data};
        FindReduceKernel(dtype, op)({sources, factors, 2 + count % 2, count, data, data});
      }
    }
  }
  EXPECT_TRUE(Same(begin, ByteVector(span)));
  munmap(mapping, span + 2 * page);
}

TEST_P(ReduceTest, RoundsEvery16BitValue) {
  std::vector<uint16_t> all(1 << 16);
  for (size_t i = 0; i < all.size(); ++i) all[i] = i;
  std::vector<uint16_t> shuffled = all;
  std::shuffle(shuffled.begin(), shuffled.end(), random_);
  std::vector<uint16_t> next = all;
  std::rotate(next.begin(), next.begin() + 1, next.end());
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    // The mean of neighbours is a tie, and the factors land just either side of it.
    ExpectReference(dtype, ReduceOp::kAvg, {BytesOf(all), BytesOf(next)});
    for (const double factor : {0.5, 0.5 + 0x1p-22, 0.5 - 0x1p-22}) {
      ExpectReference(dtype, ReduceOp::kPremulSum, {BytesOf(all), BytesOf(next)}, {0.5, factor});
    }
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax}) {
      ExpectReference(dtype, op, {BytesOf(all)});
      ExpectReference(dtype, op, {BytesOf(all), BytesOf(shuffled)});
    }
    ExpectReference(dtype, ReduceOp::kPremulSum, {BytesOf(all)},
                    {std::bit_cast<double>(~uint64_t{0})});
  }
}

TEST_P(ReduceTest, CombinesEveryPairOf8BitValues) {
  std::vector<ByteVector> sources(2, ByteVector(1 << 16));
  for (size_t i = 0; i < sources[0].size(); ++i) {
    sources[0][i] = std::byte(i & 0xff);
    sources[1][i] = std::byte(i >> 8);
  }
  for (const auto& [dtype, op] : MeaningfulPairs()) {
    if (SizeOf(dtype) == 1) ExpectReference(dtype, op, sources, {0.3, -1.7});
  }
}

TEST_P(ReduceTest, HandlesEveryPairOfSpecialValues) {
  const auto check = []<typename T>(DType dtype, T /*tag*/) {
    using Limits = std::numeric_limits<T>;
    std::vector<T> specials = {0,
                               1,
                               Limits::denorm_min(),
                               Limits::min(),
                               Limits::max(),
                               Limits::infinity(),
                               Limits::quiet_NaN(),
                               Limits::signaling_NaN()};
    for (size_t i = 0, size = specials.size(); i < size; ++i) specials.push_back(-specials[i]);
    std::vector<T> left;
    std::vector<T> right;
    for (const T a : specials) {
      left.insert(left.end(), specials.size(), a);
      right.insert(right.end(), specials.begin(), specials.end());
    }
    for (const auto& [other, op] : MeaningfulPairs()) {
      if (other == dtype) ExpectReference(dtype, op, {BytesOf(left), BytesOf(right)}, {2, 0.5});
    }
  };
  check(DType::kFloat32, float{});
  check(DType::kFloat64, double{});
}

TEST_P(ReduceTest, GivesKnownAnswers) {
  const auto one = []<typename T>(DType dtype, ReduceOp op, std::initializer_list<T> operands) {
    std::vector<ByteVector> sources;
    for (const T operand : operands) sources.push_back(BytesOf(std::vector<T>{operand}));
    T result;
    std::memcpy(&result, Reduce(dtype, op, sources).data(), sizeof result);
    return result;
  };
  using enum DType;
  using enum ReduceOp;
  using U8 = std::initializer_list<uint8_t>;
  // 256 + 1 + 1 is 258, where rounding after each step would leave 256.
  EXPECT_EQ(one(kBFloat16, kSum, std::initializer_list<uint16_t>{0x4380, 0x3f80, 0x3f80}), 0x4381);
  EXPECT_EQ(one(kFloat32, kSum, {1e8F, 1.0F, -1e8F}), 0.0F);
  EXPECT_EQ(one(kFloat32, kSum, {1e8F, -1e8F, 1.0F}), 1.0F);
  EXPECT_EQ(one(kInt32, kAvg, {-3, -4}), -3);
  EXPECT_EQ(one(kInt64, kAvg, {INT64_MAX, INT64_MAX, INT64_MAX}), INT64_MAX);
  EXPECT_EQ(one(kUint8, kSum, U8{200, 100}), 44);
  // What torch's conversions give for twice the most negative value.
  EXPECT_EQ(one(kFloat8E4M3Fn, kSum, U8{0xfe, 0xfe}), 0xfe);
  EXPECT_EQ(one(kFloat8E5M2, kSum, U8{0xfb, 0xfb}), 0xfc);
  EXPECT_EQ(one(kFloat8E4M3Fnuz, kSum, U8{0xff, 0xff}), 0x80);
  EXPECT_EQ(one(kFloat8E5M2Fnuz, kSum, U8{0xff, 0xff}), 0x80);
}

void FlushDenormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  asm volatile("msr fpcr, %0" : : "r"(mode | (1 << 24)));
#endif
}

TEST_P(ReduceTest, IgnoresAndKeepsTheCallersFloatingPointMode) {
  const std::vector<double> factors = {0.1, 1e-40, 1.0 / 3};
  for (const auto& [dtype, op] : MeaningfulPairs()) {
    std::vector<ByteVector> sources(3);
    for (ByteVector& source : sources) source = RandomBytes(1001 * SizeOf(dtype), random_);
    const ByteVector expected = ReferenceReduce(dtype, op, sources, factors);

    std::fenv_t standard;
    std::fegetenv(&standard);
    std::fesetround(FE_UPWARD);
    FlushDenormals();
    const ByteVector actual = Reduce(dtype, op, sources, factors);
    volatile float tiny = 1e-30F;
    const volatile float rounded = 1 + tiny;
    const volatile float flushed = tiny * 1e-10F;
    std::fesetenv(&standard);

    EXPECT_TRUE(Same(actual.data(), expected)) << NameOf(dtype) << " " << NameOf(op);
    EXPECT_GT(float{rounded}, 1);
    EXPECT_EQ(float{flushed}, 0);
  }
}

}  // namespace
}  // namespace shoal
