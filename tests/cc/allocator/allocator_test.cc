// The allocator within one process.

#include "allocator/allocator.h"

#include <fstream>
#include <random>
#include <vector>

#include "absl/strings/match.h"
#include "allocator/available_memory.h"
#include "allocator/placement.h"
#include "tests/cc/blocks.h"

namespace shoal::testing {
namespace {

TEST(Allocator, IgnoresOtherMemory) {
  InFreshProcess([] {
    const int foreign = 0;
    for (int round = 0; round < 2; ++round) {
      const BlockRef block = round == 0 ? nullptr : Filled(100, 1);
      for (const void* pointer : {static_cast<const void*>(&foreign), {}}) {
        EXPECT_EQ(Retain(pointer), nullptr);
        EXPECT_FALSE(Locate(pointer, 4).has_value());
        RecordStream(pointer, Stream::Host());
      }
      EXPECT_EQ(ListOpenSegments().count, round);
    }
    EXPECT_TRUE(absl::IsInvalidArgument(Export(&foreign).status()));
  });
}

TEST(Allocator, SplitsMergesAndReuses) {
  InFreshProcess([] {
    std::byte* const start = Filled(4 * kMiB, 0)->data;
    BlockRef first = Filled(kMiB, 1);
    BlockRef second = Filled(2 * kMiB - 5, 2);
    EXPECT_EQ(first->data, start);
    EXPECT_EQ(second->data, start + kMiB);
    EXPECT_EQ(GetAllocatorStats().allocated_bytes, 3 * kMiB);
    EXPECT_EQ(GetAllocatorStats().cached_bytes, kMiB);
    first = second = nullptr;
    EXPECT_EQ(Filled(4 * kMiB - 1000, 3)->data, start);
    const AllocatorStats stats = GetAllocatorStats();
    EXPECT_EQ(stats.allocations, 4U);
    EXPECT_EQ(stats.cache_hits, 3U);
    EXPECT_EQ(stats.peak_allocated_bytes, 4 * kMiB);
  });
}

TEST(Allocator, RetainAndLocateCoverExactlyTheBlock) {
  InFreshProcess([] {
    BlockRef block = Filled(1000, 1);
    std::byte* const data = block->data;
    EXPECT_TRUE(Locate(data + 10, 990).has_value());
    EXPECT_FALSE(Locate(data + 10, 991).has_value());
    EXPECT_FALSE(Locate(data + 10, SIZE_MAX).has_value());
    EXPECT_EQ(Retain(data + 1000), nullptr);
    std::shared_ptr<const void> retained = Retain(data + 999);
    block = nullptr;
    EXPECT_NE(Filled(1000, 2)->data, data);
    retained = nullptr;
    EXPECT_EQ(Retain(data), nullptr);
    EXPECT_EQ(Filled(1000, 2)->data, data);
  });
}

TEST(Allocator, ReturnsPagesToTheSystem) {
  InFreshProcess([] {
    BlockRef kept = Filled(kMiB, 7);
    Filled(16 * kMiB, 1);
    EXPECT_GE(ListOpenSegments().resident_bytes, 17 * kMiB);
    EmptyCache();
    EXPECT_LT(ListOpenSegments().resident_bytes, 6 * kMiB);
    EXPECT_TRUE(Holds(kept, 7));
    kept = nullptr;
    EmptyCache();
    EXPECT_EQ(ListOpenSegments().count, 0);
  });
}

TEST(Allocator, CapsTheCache) {
  InFreshProcess([] {
    std::vector<BlockRef> blocks;
    for (int i = 0; i < 100; ++i) blocks.push_back(Allocate(4 * kMiB).value());
    EXPECT_LT(ListOpenSegments().count, 12);
    blocks.clear();
    EXPECT_LE(GetAllocatorStats().cached_bytes, 256 * kMiB);
    EXPECT_LT(ListOpenSegments().resident_bytes, 300 * kMiB);
  });
}

TEST(Allocator, RefusesMoreThanThereIs) {
  InFreshProcess([] {
    for (const size_t bytes : {size_t{1} << 46, SIZE_MAX}) {
      const absl::Status status = Allocate(bytes).status();
      EXPECT_TRUE(absl::IsResourceExhausted(status));
      EXPECT_TRUE(absl::StrContains(status.message(), std::to_string(bytes))) << status;
    }
    EXPECT_TRUE(Holds(Filled(kMiB, 1), 1));
  });
}

TEST(AvailableMemory, IsTheTightestLimit) {
  const std::string root = FreshPath();
  const auto write = [&](const std::string& path, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  };
  write("/proc/meminfo", "MemTotal: 900 kB\nMemAvailable:    100 kB\nSwapFree:  20 kB\n");
  EXPECT_EQ(allocator::ReadAvailableMemory(root).bytes, 120 * kKiB);

  write("/proc/self/cgroup", "4:memory:/hidden/by/container\n1:cpu:/\n0::/outer/inner\n");
  write("/sys/fs/cgroup/outer/inner/memory.max", "max\n");
  write("/sys/fs/cgroup/outer/memory.max", "5000\n");
  write("/sys/fs/cgroup/outer/memory.current", "4000\n");
  write("/sys/fs/cgroup/outer/memory.stat", "shmem 9\ninactive_file 300\nactive_file 20\n");
  EXPECT_EQ(allocator::ReadAvailableMemory(root).bytes, 1320U);
  EXPECT_STREQ(allocator::ReadAvailableMemory(root).limited_by, "the cgroup");

  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
  write("/sys/fs/cgroup/memory/memory.usage_in_bytes", "100\n");
  EXPECT_EQ(allocator::ReadAvailableMemory(root).bytes, 600U);
}

// Whether a stream that reads a dropped block late still finds its contents.
bool LateReadIsIntact(bool record) {
  const Stream stream = Stream::Host();
  Gate gate(stream);
  BlockRef block = Filled(kMiB, 1);
  std::byte* const data = block->data;
  if (record) RecordStream(data + 100, stream);
  std::byte seen = {};
  EXPECT_OK(stream.Enqueue([&] {
    seen = *data;
    return absl::OkStatus();
  }));
  block = nullptr;
  const BlockRef next = Filled(kMiB, 2);
  gate.Open();
  EXPECT_OK(stream.Record().Synchronize(Patiently()));
  if (record) {
    EXPECT_EQ(Filled(kMiB, 3)->data, data);
  }
  return seen == std::byte{1};
}

TEST(RecordStream, DefersReuseUntilTheStreamHasPassed) {
  InFreshProcess([] { EXPECT_TRUE(LateReadIsIntact(/*record=*/true)); });
  InFreshProcess([] { EXPECT_FALSE(LateReadIsIntact(/*record=*/false)); });
}

TEST(Allocator, ThreadsNeverShareABlockByAccident) {
  InFreshProcess([] {
    RunThreads(4, [](int thread) {
      std::mt19937 random(thread);
      std::vector<BlockRef> blocks(32);
      for (int step = 0; step < 1500; ++step) {
        const int slot = static_cast<int>(random() % blocks.size());
        const int value = thread * 32 + slot;
        ASSERT_TRUE(blocks[slot] == nullptr || Holds(blocks[slot], value));
        blocks[slot] = Filled(random() % (size_t{1} << random() % 19), value);
        ASSERT_EQ(reinterpret_cast<uintptr_t>(blocks[slot]->data) % 256, 0U);
        if (step % 3 == 0) {
          const std::string ticket = Export(blocks[slot]->data).value();
          if (step % 2 == 0) blocks[slot] = nullptr;
          blocks[slot] = Import(ticket, Patiently()).value();
        }
        if (step % 200 == 0) EmptyCache();
      }
    });
    EmptyCache();
    EXPECT_EQ(GetAllocatorStats().imported_bytes, 0U);
    EXPECT_EQ(ListOpenSegments().count, 0);
  });
}

}  // namespace
}  // namespace shoal::testing
