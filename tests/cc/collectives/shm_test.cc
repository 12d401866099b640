#include <sys/mman.h>

#include <thread>
#include <vector>

#include "allocator/allocator.h"
#include "collectives/shm/copy.h"
#include "collectives/shm/tuning.h"
#include "tests/cc/cases.h"
#include "tests/cc/conformance.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

using ::testing::Each;

Placing OneMachine(int size) {
  Placing placing = Placing::OneMachine(size);
  placing.overrides.shm_tuning = {.step_bytes = 1024,
                                  .slice_from_bytes = 256,
                                  .zero_copy_from_bytes = 64,
                                  .stream_from_bytes = 2048,
                                  .cached_bytes = 0,
                                  .one_way_step_bytes = 256,
                                  .claim_from_bytes = 0,
                                  .stream_staging_from_bytes = 0,
                                  .interleave_from_bytes = 512,
                                  .reduction_turn_bytes = 256,
                                  .threads_from_bytes = 200,
                                  .threaded_step_bytes = 4096,
                                  .task_bytes = 256,
                                  .cores = 5};
  return placing;
}

INSTANTIATE_TEST_SUITE_P(SharedMemory, CommunicatorTest,
                         ::testing::Values(OneMachine(1), OneMachine(2), OneMachine(3),
                                           OneMachine(4), OneMachine(7)),
                         NameOfPlacing);

uint64_t CallsBy(const ProcessGroup& group, Route route) {
  uint64_t calls = 0;
  for (const Traffic& row : group.traffic()) calls += row.route == route ? row.calls : 0;
  return calls;
}

TEST(SharedMemory, IsRightEitherSideOfEveryRealThreshold) {
  for (const int size : {2, 3}) {
    std::set<size_t> thresholds;
    for (const bool oversubscribed : {false, true}) {
      const shm::Tuning tuning = shm::Tuning::For(size, oversubscribed);
      thresholds.insert({tuning.step_bytes, tuning.PartBytes(size), tuning.PartBytes(size) * size,
                         tuning.slice_from_bytes, tuning.zero_copy_from_bytes,
                         tuning.all_reduce_zero_copy_from_bytes, tuning.one_way_step_bytes,
                         tuning.claim_from_bytes, tuning.claim_from_bytes * size,
                         tuning.interleave_from_bytes});
    }
    thresholds.erase(shm::Tuning::kNever);
    RunGroup(size, [&](ProcessGroup& group) {
      uint32_t seed = 0;
      for (const Operation operation : kCollectives) {
        for (const size_t bytes : thresholds) {
          for (const size_t count : {bytes / 4 - 1, bytes / 4, bytes / 4 + 1}) {
            ++seed;
            const Case c({operation, count, 1, false, seed % 2 == 0, seed}, group.rank(), size);
            ASSERT_OK(group.Run(c.collective()));
            ASSERT_TRUE(c.Right());
          }
        }
      }
    });
  }
}

TEST(SharedMemory, LargeSharedBuffersAreReadInPlaceAndMixedOnesAreStaged) {
  RunGroup(3, [](ProcessGroup& group) {
    uint64_t in_place = 0;
    for (const Operation operation : kCollectives) {
      if (operation == Operation::kBarrier || operation == Operation::kReduce) continue;
      for (const bool shared : {true, group.rank() != 0}) {
        const Case c({.operation = operation, .count = 300'001, .shared = shared}, group.rank(), 3);
        ASSERT_OK(group.Run(c.collective()));
        ASSERT_TRUE(c.Right());
      }
      EXPECT_EQ(CallsBy(group, Route::kInPlace), ++in_place) << NameOf(operation);
    }
  });
}

TEST(SharedMemory, InterleavedCopiesKeepTheirOrderAtEveryAlignment) {
  constexpr size_t kBytes = 3001;
  for (size_t skew = 0; skew < 64; ++skew) {
    // Each stage reads what the one before it writes. The last overwrites the first's source.
    std::vector<std::byte> memory(4 * 4096);
    const auto range = [&](size_t i) { return Bytes(&memory[i * (4096 + skew)], kBytes); };
    const std::vector<std::byte> ones(kBytes, std::byte{1});
    const auto value = [](size_t i) { return static_cast<std::byte>(i % 251 + 2); };
    const auto produce = [&](size_t offset, size_t bytes) {
      for (size_t i = offset; i < offset + bytes; ++i) range(0)[i] = value(i);
    };
    std::vector<shm::Copy> copies = {
        {.to = range(1), .from = range(0).data()},
        {.to = range(2), .from = range(1).data(), .streams = true, .claims = true},
        {.to = range(0).first(2000), .from = ones.data()}};
    shm::Interleave({.reduction_bytes = shm::Turns::kCopyBytes, .prefetches = true}, kBytes,
                    produce, absl::MakeSpan(copies));
    for (size_t i = 0; i < kBytes; ++i) {
      ASSERT_EQ(range(2)[i], value(i)) << skew << " " << i;
      ASSERT_EQ(range(0)[i], i < 2000 ? ones[i] : value(i)) << skew << " " << i;
    }
  }
}

// A new thread for each task but the last.
class FreshThreads final : public Executor {
 public:
  explicit FreshThreads(int threads) : threads_(threads) {}

  int Concurrency(int /*cores*/) const override { return threads_; }

  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    most_tasks = std::max(most_tasks, count);
    std::vector<std::jthread> threads;
    for (int i = 0; i < count - 1; ++i) threads.emplace_back(task, i);
    task(count - 1);
  }

  Collective LentTo(Collective collective) {
    collective.executor = this;
    return collective;
  }

  int most_tasks = 0;

 private:
  const int threads_;
};

TEST(Threads, EveryCollectiveKeepsItsBitsWithAnyNumber) {
  for (const std::vector<int>& counts : {std::vector{2, 3}, {4, 2, 3}, {3, 1}}) {
    const int size = static_cast<int>(counts.size());
    RunPlacing(OneMachine(size), [&](ProcessGroup& group) {
      FreshThreads threads(counts[group.rank()]);
      uint32_t seed = 0;
      for (const Operation operation : kCollectives) {
        for (const size_t count : {51, 3001}) {
          for (const bool uneven : {false, true}) {
            for (const bool shared : {false, true, group.rank() == 0}) {
              ++seed;
              const Case c(
                  {operation, count, static_cast<int>(seed / 3 % size), uneven, shared, seed},
                  group.rank(), size);
              ASSERT_OK(group.Run(threads.LentTo(c.collective())));
              ASSERT_TRUE(c.Right());
            }
          }
        }
      }
      EXPECT_EQ(threads.most_tasks, counts[group.rank()] > 1 ? counts[group.rank()] : 0);
    });
  }
}

TEST(Threads, AreRightWithTheRealStepsAndNoMoreThanTheCores) {
  Placing placing = Placing::OneMachine(2);
  placing.overrides.shm_tuning = shm::Tuning::For(2, false);
  placing.overrides.shm_tuning->cores = 3;
  RunPlacing(placing, [](ProcessGroup& group) {
    for (const Operation operation : {Operation::kAllReduce, Operation::kGather}) {
      FreshThreads threads(64);
      const Case c({operation, 600'001}, group.rank(), 2);
      ASSERT_OK(group.Run(threads.LentTo(c.collective())));
      ASSERT_TRUE(c.Right());
      EXPECT_EQ(threads.most_tasks, 3) << NameOf(operation);
    }
  });
}

TEST(Threads, RootReducesSharedBuffersInPlaceOnlyWithEnough) {
  RunPlacing(OneMachine(3), [](ProcessGroup& group) {
    for (const int count : {2, 3}) {
      FreshThreads threads(group.rank() == 1 ? count : 1);
      const Case c({Operation::kReduce, 3001, 1, false, true}, group.rank(), 3);
      ASSERT_OK(group.Run(threads.LentTo(c.collective())));
      ASSERT_TRUE(c.Right());
      EXPECT_EQ(CallsBy(group, Route::kInPlace), count == 3 ? 1 : 0);
    }
  });
}

TEST(Threads, AreLeftAloneByASmallCallAndByOneInTheBackground) {
  RunPlacing(OneMachine(2), [](ProcessGroup& group) {
    FreshThreads threads(3);
    const Case small({Operation::kAllGather, 49}, group.rank(), 2);
    ASSERT_OK(group.Run(threads.LentTo(small.collective())));
    const Case large({Operation::kAllGather, 3001}, group.rank(), 2);
    const Work work = group.Start(threads.LentTo(large.collective()));
    while (!work.done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    ASSERT_OK(work.Wait());
    ASSERT_TRUE(large.Right());
    EXPECT_EQ(threads.most_tasks, 0);
  });
}

// Ranks that write the same values to the same memory do race, as ThreadSanitizer sees it.
#ifndef __SANITIZE_THREAD__

// One block that all ranks of `group` hold.
BlockRef CommonBlock(ProcessGroup& group, size_t bytes) {
  const BlockRef own = Allocate(bytes).value();
  std::string tickets;
  for (int rank = 0; rank < group.size(); ++rank) tickets += Export(own->data).value();
  std::string ticket(tickets.size() / group.size(), 0);
  EXPECT_OK(group.Run(Scatter(tickets, ticket, 0)));
  BlockRef block = Import(ticket, Deadline::After(kTestTimeout)).value();
  EXPECT_OK(group.Run(Barrier()));
  return block;
}

TEST(SharedMemory, AllRanksMayPassTheVerySameMemory) {
  constexpr size_t kMost = 700'001;
  void* unseen =
      mmap(nullptr, kMost * 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(unseen, MAP_FAILED);
  for (const int size : {2, 3}) {
    RunGroup(size, [&](ProcessGroup& group) {
      const BlockRef seen = CommonBlock(group, kMost * 4);
      for (void* memory : {unseen, static_cast<void*>(seen->data)}) {
        for (const size_t count : {size_t{1}, size_t{1000}, size_t{20'000}, kMost}) {
          const absl::Span<float> values(static_cast<float*>(memory), count);
          if (group.rank() == 0) std::ranges::fill(values, 1);
          ASSERT_OK(group.Run(Barrier()));
          ASSERT_OK(group.Run(AllReduce({values.data(), count})));
          EXPECT_EQ(std::ranges::count(values, size), count);
          ASSERT_OK(group.Run(Barrier()));
        }
      }
    });
  }
  munmap(unseen, kMost * 4);
}

TEST(SharedMemory, GatherIntoOneSharedOutputIsNotStaged) {
  constexpr size_t kCount = 50'001;
  RunGroup(3, [](ProcessGroup& group) {
    const BlockRef block = CommonBlock(group, 3 * kCount * 4);
    const int* all = reinterpret_cast<int*>(block->data);
    const std::vector<int> own(kCount, group.rank() + 1);
    ASSERT_OK(group.Run(AllGather(own, Buffer(all, 3 * kCount))));
    for (size_t i = 0; i < 3 * kCount; ++i) ASSERT_EQ(all[i], i / kCount + 1);
    EXPECT_EQ(CallsBy(group, Route::kInPlace), 1);
  });
}

TEST(SharedMemory, GatherReadsAPeersInputBeforeTheRootsPartLandsOnIt) {
  static constexpr size_t kCount = 50'001;
  RunGroup(2, [](ProcessGroup& group) {
    const BlockRef block = CommonBlock(group, kCount * 4);
    const absl::Span<int> common(reinterpret_cast<int*>(block->data), kCount);
    const std::vector<int> own(kCount, 1);
    std::vector<int> from_peer(kCount);
    const std::vector<Buffer> outputs = {{common.data(), kCount}, Buffer(from_peer)};
    for (int round = 0; round < 50; ++round) {
      if (group.rank() == 0) std::ranges::fill(common, 2);
      ASSERT_OK(group.Run(Barrier()));
      ASSERT_OK(group.Run(Gather(group.rank() == 0 ? Buffer(own) : outputs[0], outputs, 0)));
      if (group.rank() != 0) continue;
      ASSERT_EQ(std::ranges::count(common, 1), kCount);
      ASSERT_EQ(std::ranges::count(from_peer, 2), kCount);
    }
  });
}

TEST(SharedMemory, BuffersThatOverlapInPartFailEveryRank) {
  for (const size_t count : {4, 100'000}) {
    RunGroup(3, [count](ProcessGroup& group) {
      const BlockRef block = CommonBlock(group, (count + 3) * 4);
      const absl::Span<int> all(reinterpret_cast<int*>(block->data), count + 3);
      if (group.rank() == 0) std::ranges::fill(all, 1);
      ASSERT_OK(group.Run(Barrier()));
      EXPECT_THAT(group.Run(AllReduce({&all[group.rank()], count})),
                  FailsWith("overlap", "rank 0", "rank 1"));
      EXPECT_THAT(all, Each(1));
    });
  }
}

#endif

}  // namespace
}  // namespace shoal::testing
