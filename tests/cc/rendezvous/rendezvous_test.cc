#include "rendezvous/rendezvous.h"

#include <csignal>
#include <thread>

#include "base/settings.h"
#include "rendezvous/file_store.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

using std::chrono::milliseconds;

// Unknown users are not counted, and `keeper` stops the file from going, so it keeps stale keys
// as torch's stores do.
class RendezvousTest : public ::testing::Test {
 protected:
  absl::Status Join(int rank, int size, Duration timeout = kTestTimeout) {
    const auto store = FileStore::Open(path_, 0);
    const auto group = ProcessGroup::Create(*store.value(), rank, size, {.timeout = timeout});
    if (!group.ok()) return group.status();
    int sum = rank;
    EXPECT_OK((*group)->Run(AllReduce({&sum, 1})));
    EXPECT_EQ(sum, size * (size - 1) / 2);
    return absl::OkStatus();
  }

  const std::string path_ = FreshPath();
  const std::unique_ptr<FileStore> keeper_ = FileStore::Open(path_, 0).value();
};

TEST_F(RendezvousTest, StaleKeysOfOtherSizesDoNoHarmInAnyOrderOfArrival) {
  int run = 0;
  for (const int size : {3, 2, 4, 3, 3, 1, 2}) {
    ++run;
    RunProcesses(size, [&](int rank) {
      std::this_thread::sleep_for(milliseconds((rank + run) % size * 15));
      EXPECT_OK(Join(rank, size));
    });
  }
}

TEST_F(RendezvousTest, GroupsFormBackToBackUnderTheSameKeys) {
  RunProcesses(3, [&](int rank) {
    for (int i = 0; i < 20; ++i) ASSERT_OK(Join(rank, 3));
  });
}

TEST_F(RendezvousTest, GarbageUnderItsKeysDoesNoHarm) {
  for (const char* key : {"shoal/board", "shoal/rank/0", "shoal/rank/1"}) {
    ASSERT_OK(keeper_->Set(key, std::string(45, '\xff')));
  }
  RunProcesses(2, [&](int rank) { EXPECT_OK(Join(rank, 2)); });
}

TEST_F(RendezvousTest, TimeoutNamesTheMissingRankAndALaterAttemptWorks) {
  RunProcesses(2, [&](int rank) {
    EXPECT_THAT(Join(rank, 3, rank == 0 ? milliseconds(1500) : kTestTimeout),
                FailsWith("timed out", "rank 2"));
  });
  RunProcesses(3, [&](int rank) { EXPECT_OK(Join(rank, 3)); });
}

TEST_F(RendezvousTest, DifferentWorldSizesFailEveryRank) {
  for (const int odd : {0, 1}) {
    RunProcesses(2, [&](int rank) {
      EXPECT_THAT(Join(rank, rank == odd ? 3 : 2), FailsWith("world size 2", "world size 3"));
    });
  }
}

TEST_F(RendezvousTest, DifferentSettingsFailEveryRank) {
  RunProcesses(3, [&](int rank) {
    const auto store = FileStore::Open(path_, 0);
    EXPECT_THAT(
        Rendezvous::Join(**store, rank, RankNames(3), rank == 2 ? "odd" : "usual", kTestTimeout)
            .status(),
        FailsWith("rank 2", "odd", "usual"));
  });
}

TEST_F(RendezvousTest, TwoClaimsToOneRankFailEveryProcess) {
  for (const int claimed : {0, 1}) {
    RunProcesses(3, [&](int process) {
      EXPECT_THAT(Join(process == 2 ? claimed : process, 3),
                  FailsWith("claim rank " + std::to_string(claimed)));
    });
  }
}

TEST_F(RendezvousTest, DeathAfterMeetingIsNamed) {
  for (const int victim : {0, 2}) {
    RunProcesses(
        3,
        [&](int rank) {
          if (rank != victim) {
            EXPECT_THAT(Join(rank, 3), FailsWith("rank " + std::to_string(victim) + " died"));
            return;
          }
          const auto store = FileStore::Open(path_, 0);
          ASSERT_OK(
              Rendezvous::Join(**store, rank, RankNames(3), Settings().Terms(), kTestTimeout));
          raise(SIGKILL);
        },
        {victim});
  }
}

TEST_F(RendezvousTest, RankOutsideTheGroupIsRefused) {
  EXPECT_THAT(Join(2, 2), FailsWith("no rank 2"));
  EXPECT_THAT(Join(0, 0), FailsWith("group of 0"));
}

}  // namespace
}  // namespace shoal::testing
