// ProcessGroup::Shrink. Deaths in the middle of it are in the soak test, and a cut link is in
// tests/python/test_shrink.py.

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <fstream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "backend/shrinker.h"
#include "collectives/gloo/gloo_network.h"
#include "tests/cc/groups.h"
#include "tests/cc/memory_network.h"

namespace shoal::testing {
namespace {

using ::testing::ElementsAreArray;
using Kind = Failure::Kind;

constexpr Duration kShortTimeout = std::chrono::milliseconds(100);

// Numbers that forked ranks share.
class SharedNumbers {
 public:
  ~SharedNumbers() { munmap(numbers_, kBytes); }

  std::atomic<int>& operator[](int index) const { return numbers_[index]; }

  void Await(int index, int least = 1) const {
    while (numbers_[index] < least) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

 private:
  static constexpr size_t kBytes = 4096;
  std::atomic<int>* const numbers_ = static_cast<std::atomic<int>*>(
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

Placing On(std::string name, std::vector<std::vector<int>> machines, bool threads = false) {
  return {std::move(name), {std::move(machines)}, threads ? ConnectInMemory : ConnectGloo, threads};
}

// Shrinks, and checks that the successor has the `expected` ranks and works.
std::unique_ptr<ProcessGroup> ShrinkTo(ProcessGroup& group, const std::vector<int>& excluded,
                                       const std::vector<int>& expected) {
  const int own = group.global_ranks()[group.rank()];
  auto successor = group.Shrink(excluded);
  EXPECT_OK(successor);
  if (!successor.ok()) return nullptr;
  EXPECT_THAT(group.Run(Barrier()), FailsWith("destroyed"));
  EXPECT_THAT((*successor)->global_ranks(), ElementsAreArray(expected));
  std::vector<int> gathered((*successor)->size());
  EXPECT_OK((*successor)->Run(AllGather({&own, 1}, gathered)));
  EXPECT_THAT(gathered, ElementsAreArray(expected));
  return *std::move(successor);
}

std::vector<int> RanksAtFault(const absl::Status& status) {
  return Failure::Of(status).value_or(Failure()).ranks;
}

// Nobody dies in these, so ThreadSanitizer can run them.
class Healthy : public ::testing::TestWithParam<Placing> {};

INSTANTIATE_TEST_SUITE_P(Shrink, Healthy,
                         ::testing::Values(Placing::OneMachine(4),
                                           On("TwoMachines", {{0, 2}, {1, 3}}, true),
                                           On("FourMachines", {{0}, {1}, {2}, {3}}, true)),
                         NameOfPlacing);

TEST_P(Healthy, WhatAnyRankExcludesIsExcluded) {
  RunPlacing(GetParam(), [](ProcessGroup& group) {
    if (group.rank() == 1) ShrinkTo(group, {0}, {1, 2});
    if (group.rank() == 2) ShrinkTo(group, {3}, {1, 2});
    if (group.rank() == 0 || group.rank() == 3) {
      EXPECT_THAT(group.Shrink({}).status(), IsFailure(Kind::kAborted, {group.rank()}));
    }
  });
}

TEST_P(Healthy, AMinorityGoesOnIfTheOthersAreInReach) {
  const SharedNumbers done;
  RunPlacing(GetParam(), [&](ProcessGroup& group) {
    if (group.rank() == 3) {
      ShrinkTo(group, {0, 1, 2}, {3});
      done[0] = 1;
      return;
    }
    done.Await(0);
    EXPECT_THAT(group.Shrink({3}).status(), FailsWith("has been excluded"));
  });
}

TEST_P(Healthy, SidesThatExcludeEachOtherNeverBothGoOn) {
  for (int round = 0; round < 6; ++round) {
    const SharedNumbers
        counts;  // Of the ranks of each side that went on, and of all that are done.
    RunPlacing(GetParam(), [&](ProcessGroup& group) {
      const auto side_of = [&](int rank) { return round % 2 == 0 ? rank % 2 : rank / 2; };
      std::vector<int> others;
      for (int rank = 0; rank < 4; ++rank) {
        if (side_of(rank) != side_of(group.rank())) others.push_back(rank);
      }
      const auto successor = group.Shrink(others);
      if (successor.ok()) ++counts[side_of(group.rank())];
      if (!successor.ok()) EXPECT_THAT(successor.status(), FailsWith("has been excluded"));
      ++counts[2];
      counts.Await(2, 4);
    });
    EXPECT_TRUE(counts[0] == 0 || counts[1] == 0);
  }
}

TEST_P(Healthy, ATimeoutNamesTheLateRankWhichTheNextCallCanExclude) {
  const SharedNumbers counts;
  RunPlacing(GetParam(), [&](ProcessGroup& group) {
    if (group.rank() == 0 || group.rank() == 3) return counts.Await(1, 2);
    group.SetTimeout(kShortTimeout);
    std::vector<int> late;
    while (late != std::vector{3}) late = RanksAtFault(group.Shrink({0}).status());
    group.SetTimeout(kTestTimeout);
    ++counts[0];
    counts.Await(0, 2);
    ShrinkTo(group, late, {1, 2});
    ++counts[1];
  });
}

TEST_P(Healthy, AnErrorOfOneSurvivorIsEveryones) {
  RunPlacing(GetParam(), [](ProcessGroup& group) {
    const auto fail = [] { return absl::ResourceExhaustedError("no descriptor is left"); };
    if (group.rank() == 0) std::this_thread::sleep_for(kShortTimeout);  // So that the others sleep.
    EXPECT_THAT(group.shrinker().Shrink({}, {.announce = fail}).status(),
                FailsWith("no descriptor is left"));
    ShrinkTo(group, {}, {0, 1, 2, 3});
  });
}

TEST(Shrink, BadArgumentsLeaveTheGroupWorking) {
  RunGroup(2, [](ProcessGroup& group) {
    EXPECT_THAT(group.Shrink({2}).status(), FailsWith("no rank 2"));
    EXPECT_THAT(group.Shrink({group.rank()}).status(), FailsWith("among the excluded"));
    EXPECT_OK(group.Run(Barrier()));
    ShrinkTo(group, {}, {0, 1});
    EXPECT_THAT(group.Shrink({}).status(), FailsWith("destroyed"));
  });
}

#ifndef __SANITIZE_THREAD__

void AwaitStop(pid_t process) {
  std::string field;
  while (field != "T") {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    std::ifstream("/proc/" + std::to_string(process) + "/stat") >> field >> field >> field;
  }
}

class Faulty : public ::testing::TestWithParam<Placing> {};

INSTANTIATE_TEST_SUITE_P(Shrink, Faulty,
                         ::testing::Values(Placing::OneMachine(4), On("Pairs", {{0, 1}, {2, 3}}),
                                           On("OneAndThree", {{0}, {1, 2, 3}})),
                         NameOfPlacing);

TEST_P(Faulty, RankZeroDiesAgainAndAgain) {
  const auto body = [](ProcessGroup& first) {
    std::unique_ptr<ProcessGroup> held;
    for (ProcessGroup* group = &first; group != nullptr && group->size() > 1; group = held.get()) {
      std::vector<int> survivors = group->global_ranks();
      if (group->rank() == 0) raise(SIGKILL);
      const absl::Status status = group->Run(Barrier());
      EXPECT_THAT(status, IsFailure(Kind::kDied, {survivors[0]}));
      survivors.erase(survivors.begin());
      auto successor = group->Shrink(RanksAtFault(status));
      ASSERT_OK(successor);
      held = *std::move(successor);
      EXPECT_EQ(held->global_ranks(), survivors);
    }
  };
  RunPlacing(GetParam(), body, {0, 1, 2});
}

TEST_P(Faulty, RanksThatHaveDiedOrLeftNeedNotBeNamed) {
  const auto body = [](ProcessGroup& group) {
    if (group.rank() == 0) raise(SIGKILL);
    if (group.rank() != 2) ShrinkTo(group, {}, {1, 3});
  };
  RunPlacing(GetParam(), body, {0});
}

TEST_P(Faulty, AStoppedRankCanFormNoGroupWhenItResumes) {
  const SharedNumbers numbers;  // Its pid, and the survivors that are done.
  RunPlacing(GetParam(), [&](ProcessGroup& group) {
    if (group.rank() == 0) {
      numbers[0] = getpid();
      raise(SIGSTOP);
      EXPECT_FALSE(group.Run(Barrier()).ok());
      EXPECT_THAT(group.Shrink({1, 2, 3}).status(), IsFailure(Kind::kAborted, {0}));
      return;
    }
    numbers.Await(0);
    AwaitStop(numbers[0]);
    ShrinkTo(group, {0}, {1, 2, 3});
    if (++numbers[1] == 3) kill(numbers[0], SIGCONT);
  });
}

TEST(Shrink, AMinorityWaitsForTheMachinesThatDoNotAnswer) {
  const SharedNumbers numbers;  // Rank 0's pid, and whether rank 1 is done.
  RunPlacing(On("Two", {{0}, {1}}), [&](ProcessGroup& group) {
    if (group.rank() == 0) {
      numbers[0] = getpid();
      raise(SIGSTOP);
      return numbers.Await(1);
    }
    numbers.Await(0);
    AwaitStop(numbers[0]);
    group.SetTimeout(kShortTimeout);
    const absl::Status status = group.Shrink({0}).status();
    EXPECT_THAT(status, IsFailure(Kind::kTimeout, {0}));
    EXPECT_THAT(status, FailsWith("no majority"));
    group.SetTimeout(kTestTimeout);
    kill(numbers[0], SIGCONT);
    ShrinkTo(group, {0}, {1});
    numbers[1] = 1;
  });
}

#endif

}  // namespace
}  // namespace shoal::testing
