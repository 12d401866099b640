#include "backend/process_group.h"

#include <atomic>
#include <future>
#include <list>
#include <thread>
#include <vector>

#include "allocator/allocator.h"
#include "rendezvous/file_store.h"
#include "stream/stream.h"
#include "tests/cc/cases.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

using std::chrono::milliseconds;
using ::testing::Each;

// Holds `waiter` back until `other` calls this too, apart from the order of collectives.
void Release(ProcessGroup& group, int other, int waiter) {
  if (group.rank() == other) ASSERT_OK(group.Send({}, waiter).Wait());
  if (group.rank() == waiter) ASSERT_OK(group.Receive({}, other).Wait());
}

TEST(ProcessGroup, BlockingAndStartedCallsRunInTheOrderIssued) {
  RunGroup(3, [](ProcessGroup& group) {
    std::list<Case> cases;
    std::vector<Work> works;
    for (uint32_t i = 0; i < 180; ++i) {
      const Case& c = cases.emplace_back(
          CaseSpec{kCollectives[i % kCollectives.size()], i * 37, 1, i % 2 == 0, false, i},
          group.rank(), 3);
      // Each rank makes another choice.
      if ((i + group.rank()) % 4 == 0) {
        ASSERT_OK(group.Run(c.collective()));
      } else {
        works.push_back(group.Start(c.collective()));
      }
    }
    for (auto work = works.rbegin(); work != works.rend(); ++work) ASSERT_OK(work->Wait());
    for (const Case& c : cases) ASSERT_TRUE(c.Right());
    EXPECT_EQ(group.calls(), 180);
  });
}

TEST(ProcessGroup, ThreadsShareAGroup) {
  RunGroup(2, [](ProcessGroup& group) {
    RunThreads(4, [&](int thread) {
      for (int i = 0; i < 200; ++i) {
        std::vector<int> values(100, group.rank() + 1);
        ASSERT_OK(thread % 2 == 0 ? group.Run(AllReduce(values))
                                  : group.Start(AllReduce(values)).Wait());
        ASSERT_THAT(values, Each(3));
      }
    });
  });
}

TEST(ProcessGroup, CallbackMayWaitForTheCallbackOfACallThatItMakes) {
  RunGroup(2, [](ProcessGroup& group) {
    int value = 1;
    const auto outer = std::make_shared<std::promise<void>>();
    group.Start(AllReduce({&value, 1})).OnDone([&, outer](const absl::Status& status) {
      EXPECT_OK(status);
      const auto inner = std::make_shared<std::promise<absl::Status>>();
      group.Start(AllReduce({&value, 1})).OnDone([inner](const absl::Status& s) {
        inner->set_value(s);
      });
      EXPECT_OK(inner->get_future().get());
      outer->set_value();
    });
    outer->get_future().wait();
    EXPECT_EQ(value, 4);
  });
}

TEST(ProcessGroup, TimeoutOfOneWaitLeavesTheGroupWhole) {
  RunGroup(2, [](ProcessGroup& group) {
    int sum = 1;
    int message = group.rank();
    if (group.rank() == 1) {
      Release(group, 0, 1);
      ASSERT_OK(group.Run(AllReduce({&sum, 1})));
      ASSERT_OK(group.Send({&message, 1}, 0, 5).Wait());
    } else {
      const std::vector works = {group.Start(AllReduce({&sum, 1})),
                                 group.Receive({&message, 1}, 1, 5)};
      for (const Work& work : works) {
        EXPECT_TRUE(absl::IsDeadlineExceeded(work.Wait(milliseconds(30))));
        EXPECT_FALSE(work.done());
      }
      Release(group, 0, 1);
      for (const Work& work : works) EXPECT_OK(work.Wait());
    }
    EXPECT_EQ(sum, 2);
    EXPECT_EQ(message, 1);
  });
}

TEST(ProcessGroup, ErrorNamesTheCallAndLaterCallsNameTheFirstFailure) {
  RunGroup(2, [](ProcessGroup& group) {
    ASSERT_OK(group.Run(Barrier()));
    std::vector<float> values(4 + group.rank());
    EXPECT_THAT(group.Start(AllReduce(values)).Wait(),
                FailsWith("all_reduce (call 2)", "rank 0: all_reduce(4 x float32, SUM)",
                          "rank 1: all_reduce(5 x float32, SUM)"));
    EXPECT_THAT(group.Run(Barrier()), FailsWith("barrier (call 3)", "all_reduce (call 2)"));
    EXPECT_THAT(group.Send(values, 0).Wait(), FailsWith("send", "disagree"));
  });
}

TEST(ProcessGroup, BatchThatFailsByItselfDoesNotLeavePeersWaiting) {
  RunGroup(2, [](ProcessGroup& group) {
    const absl::Status status = group.RunBatch([&](ProcessGroup::Runner run) {
      return group.rank() == 1 ? absl::InternalError("out of luck") : run(Barrier());
    });
    EXPECT_THAT(status, FailsWith("out of luck"));
    EXPECT_THAT(group.failure(), FailsWith("rank 1"));
  });
}

TEST(ProcessGroup, ShutdownDrainsCollectivesAndCancelsReceives) {
  RunGroup(2, [](ProcessGroup& group) {
    std::vector<int> values(100'000, 1);
    int never = 0;
    const Work receive = group.Receive({&never, 1}, group.rank());
    if (group.rank() == 1) std::this_thread::sleep_for(milliseconds(50));
    for (int i = 0; i < 3; ++i) group.Start(AllReduce(values));
    group.Shutdown();
    EXPECT_EQ(std::ranges::count(values, 8), values.size());
    EXPECT_THAT(receive.Wait(), FailsWith("destroyed"));
    EXPECT_THAT(group.Run(Barrier()), FailsWith("destroyed"));
    EXPECT_THAT(group.Start(Barrier()).Wait(), FailsWith("destroyed"));
  });
}

TEST(ProcessGroup, RankThatLeavesFailsOnlyThoseThatStillNeedIt) {
  RunGroup(3, [](ProcessGroup& group) {
    int value = group.rank();
    ASSERT_OK(group.Run(AllReduce({&value, 1})));
    if (group.rank() == 2) return;
    Release(group, 0, 1);
    Release(group, 1, 0);
    if (group.rank() == 0) EXPECT_THAT(group.Run(Barrier()), FailsWith("has exited"));
  });
}

TEST(ProcessGroup, MonitoredBarrierNamesEveryLateRank) {
  RunGroup(4, [](ProcessGroup& group) {
    ASSERT_OK(group.MonitoredBarrier(kTestTimeout));
    ASSERT_OK(group.Run(Barrier()));
    if (group.rank() != 1) {
      while (group.failure().ok()) std::this_thread::sleep_for(milliseconds(5));
      return;
    }
    std::vector<int> late;
    EXPECT_THAT(group.MonitoredBarrier(milliseconds(50), &late),
                FailsWith("rank 0, rank 2, rank 3"));
    EXPECT_EQ(late, std::vector({0, 2, 3}));
    EXPECT_THAT(group.failure(), IsFailure(Failure::Kind::kTimeout, late));
  });
}

TEST(ProcessGroup, MonitoredBarrierMayLeaveItsTimeoutToRankZero) {
  RunGroup(2, [](ProcessGroup& group) {
    if (group.rank() == 0) std::this_thread::sleep_for(milliseconds(100));
    const Duration timeout = group.rank() == 0 ? kTestTimeout : milliseconds(1);
    EXPECT_OK(group.MonitoredBarrierWith(timeout, nullptr, BarrierMonitor::kRankZero));
  });
}

TEST(ProcessGroup, FailureHasGlobalRanks) {
  RunRanks(2, [path = FreshPath()](int rank) {
    const auto store = FileStore::Open(path, 2).value();
    const auto group = ProcessGroup::Create(*store, rank, 2, {.global_ranks = {8, 5}}).value();
    if (rank == 0) EXPECT_THAT(group->Run(Barrier()), IsFailure(Failure::Kind::kLeft, {5}));
  });
}

TEST(ProcessGroup, CollectiveStartsAfterTheCurrentStreamsWork) {
  RunGroup(2, [](ProcessGroup& group) {
    const StreamGuard guard(Stream::Host());
    for (const bool blocking : {true, false}) {
      int value = 0;
      ASSERT_OK(CurrentStream().Enqueue([&] {
        std::this_thread::sleep_for(milliseconds(30));
        value = 21;
        return absl::OkStatus();
      }));
      ASSERT_OK(blocking ? group.Run(AllReduce({&value, 1}))
                         : group.Start(AllReduce({&value, 1})).Wait());
      EXPECT_EQ(value, 42);
    }
  });
}

TEST(ProcessGroup, StartedCallKeepsItsBlockFromReuse) {
  RunGroup(2, [](ProcessGroup& group) {
    BlockRef block = Allocate(4096).value();
    std::byte* const data = block->data;
    if (group.rank() == 1) Release(group, 0, 1);
    const Work work = group.Start(Broadcast({data, 4096}, 1));
    block.reset();
    if (group.rank() == 0) {
      EXPECT_NE(Allocate(4096).value()->data, data);
      Release(group, 0, 1);
    }
    EXPECT_OK(work.Wait());
  });
}

TEST(ProcessGroup, BadArgumentsAreErrors) {
  RunGroup(1, [](ProcessGroup& group) {
    std::vector<float> four(4);
    std::vector<int> ints(4);
    const std::vector<Buffer> two_parts = {four, four};
    EXPECT_THAT(group.Run(AllReduce({nullptr, 1, DType::kInt8})), FailsWith("null"));
    EXPECT_THAT(group.Run(AllReduce({four.data(), SIZE_MAX / 2})), FailsWith("elements"));
    EXPECT_THAT(group.Run(AllGather(four, ints)), FailsWith("float32", "int32"));
    EXPECT_THAT(group.Run(AllGather(four, two_parts)), FailsWith("2 entries", "1 ranks"));
    EXPECT_THAT(group.Run(AllGather({four.data(), 3}, four)), FailsWith("3 elements", "4"));
    EXPECT_THAT(group.Send(four, 1).Wait(), FailsWith("peer is 1"));
    EXPECT_THAT(group.Send(four, kAnySource).Wait(), FailsWith("peer is -1"));
    EXPECT_OK(group.Run(Barrier()));
  });
}

}  // namespace
}  // namespace shoal::testing
