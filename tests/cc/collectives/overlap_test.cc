// The searches for overlapping buffers, against trying every pair.

#include "collectives/overlap.h"

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "collectives/call.h"
#include "gtest/gtest.h"

namespace shoal::testing {
namespace {

TEST(AnyOverlap, AgreesWithTryingEveryPair) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same cases every time.
  std::array<std::byte, 512> memory = {};
  std::array<int, 2> verdicts = {};
  for (int round = 0; round < 20'000; ++round) {
    std::array<std::vector<Bytes>, 2> lists;
    for (std::vector<Bytes>& list : lists) {
      list.resize(random() % 12);
      for (Bytes& range : list) range = {&memory[random() % 100 * 4], random() % 7};
    }
    const bool unless_aligned = round % 2 == 0;
    bool expected = false;
    for (const Bytes a : lists[0]) {
      for (const Bytes b : lists[1]) {
        expected |= Overlap(a, b) && !(unless_aligned && a.data() == b.data());
      }
    }
    ASSERT_EQ(AnyOverlap(lists[0], lists[1], unless_aligned), expected) << round;
    ++verdicts[expected ? 1 : 0];
  }
  EXPECT_GT(std::ranges::min(verdicts), 1000);
}

// Each rank has memory of its own, or all have a part of one buffer; and then a few go astray.
std::vector<Extents> RandomExtents(const OperationTraits& traits, int size, std::mt19937& random) {
  constexpr uint64_t kPart = 8;
  const uint64_t whole = kPart * size;
  const auto extent = [&](bool per_rank, uint64_t style, uint64_t rank) {
    Extent made = {.bytes = style == 0 ? 0 : per_rank ? whole : kPart};
    if (style == 1) made.placement.segment.low = 1 + random();
    if (style == 2 && !per_rank) made.placement.offset = rank * kPart;
    if (random() % (4 * size) == 0) made.placement = {.offset = random() % (2 * size) * kPart / 2};
    return made;
  };
  const uint64_t input_style = random() % 4;
  const uint64_t output_style = random() % 4;
  std::vector<Extents> extents(size);
  for (int rank = 0; rank < size; ++rank) {
    extents[rank].input = extent(traits.input_per_rank, input_style, rank);
    extents[rank].output = extent(traits.output_per_rank, output_style, rank);
  }
  return extents;
}

TEST(CheckOverlap, AgreesWithTryingEveryPair) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same cases every time.
  std::array<int, 3> verdicts = {};
  for (int round = 0; round < 5'000; ++round) {
    const int size = 3 + static_cast<int>(random() % 7);
    const Collective collective = {.operation = static_cast<Operation>(random() % 8)};
    const Call call(collective, 0, size, kForever);
    const RankNames names(size);
    const std::vector<Extents> extents = RandomExtents(call.traits(), size, random);
    const auto verdict = [&](const auto& takes_part) {
      const absl::StatusOr<bool> shared = CheckOverlap(
          call, names, [&](int rank) { return takes_part(rank) ? &extents[rank] : nullptr; });
      return shared.ok() ? static_cast<int>(*shared) : 2;
    };
    int expected = 0;
    for (int a = 0; a < size; ++a) {
      for (int b = 0; b < a; ++b) {
        expected = std::max(expected, verdict([&](int rank) { return rank == a || rank == b; }));
      }
    }
    ASSERT_EQ(verdict([](int) { return true; }), expected) << round;
    ++verdicts[expected];
  }
  EXPECT_GT(std::ranges::min(verdicts), 300);
}

}  // namespace
}  // namespace shoal::testing
