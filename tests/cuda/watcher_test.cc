// CallWatcher, with a stand-in for whoever is given the calls. It needs no GPU.

#include <atomic>
#include <csignal>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "backend/cuda/call_comparison.h"
#include "backend/cuda/call_signer.h"
#include "backend/cuda/call_watcher.h"
#include "base/completion.h"
#include "base/interrupt.h"
#include "collectives/gloo/gloo_network.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

using ::testing::HasSubstr;
using Progress = ForwardedQueue::Progress;

// Longer than the watcher lets running calls go on after a death.
constexpr Duration kPastTheGrace = std::chrono::milliseconds(700);

class Watched final : public ForwardedQueue {
 public:
  explicit Watched(ProcessGroup& group)
      : signer(group.rank(), group.size()),
        watcher(CallWatcher::Start(group.context(), *this).value()) {}
  ~Watched() { watcher->Close(/*finished=*/false); }

  Probe ProbeCalls(std::optional<int> /*peer*/, bool /*replays*/) override {
    return [this] { return progress.load(); };
  }
  void GiveUp(const absl::Status& cause) override {
    cause_ = cause;
    given_up_.Finish(absl::OkStatus());
  }

  void Issue(const Signature& call, bool batched = false) const {
    CallWatcher::Issue(*watcher, {&call, 1}, batched).Succeeded();
  }
  Signature AllReduce(uint64_t count, ReduceOp op = ReduceOp::kSum) const {
    return signer.Sign(Operation::kAllReduce, DType::kFloat32, op, 0, {}, {4 * count});
  }
  static Signature Message(Operation operation, int peer, uint64_t count) {
    return {operation, DType::kFloat32, {}, 0, peer, 4 * count};
  }

  absl::Status Cause() {
    EXPECT_OK(given_up_.Await(Deadline::After(kTestTimeout)));
    return cause_;
  }
  bool given_up() const { return given_up_.done(); }

  std::atomic<Progress> progress = Progress::kRunning;

 private:
  Completion given_up_;
  absl::Status cause_;

 public:
  const CallSigner signer;
  const std::shared_ptr<CallWatcher> watcher;
};

// Gives the watcher time to go wrong once `rank` has gone.
void Outlive(ProcessGroup& group, int rank) {
  while (group.context().CheckPresence(rank).ok()) std::this_thread::sleep_for(kWatchInterval);
  std::this_thread::sleep_for(kPastTheGrace);
}

class WatcherTest : public ::testing::TestWithParam<Placing> {
 protected:
  void Run(const std::function<void(ProcessGroup&, Watched&)>& body,
           const std::set<int>& killed = {}) {
    const auto run = [&](ProcessGroup& group) {
      Watched watched(group);
      ASSERT_OK(group.Run(Barrier()));
      body(group, watched);
    };
    RunPlacing(GetParam(), run, killed);
  }
};

TEST_P(WatcherTest, EveryRankLearnsEachRanksCall) {
  Run([](ProcessGroup& group, Watched& self) {
    self.progress = Progress::kFinished;  // NCCL may well finish such calls.
    for (int call = 1; call <= 300; ++call) {
      self.Issue(
          self.AllReduce(call, call == 7 && group.rank() == 2 ? ReduceOp::kMax : ReduceOp::kSum));
    }
    const absl::Status cause = self.Cause();
    EXPECT_THAT(cause, FailsWith("CUDA collective 7:", "rank 0", "all_reduce(7 x float32, SUM)",
                                 "rank 2: all_reduce(7 x float32, MAX)"));
    EXPECT_EQ(Failure::Of(cause)->kind, Failure::Kind::kDisagreement);
  });
}

TEST_P(WatcherTest, MessageOfAnotherSizeIsNamed) {
  Run([](ProcessGroup& group, Watched& self) {
    for (const int count : {5, 5 + group.rank()}) {
      if (group.rank() == 1) self.Issue(Watched::Message(Operation::kSend, 2, count));
      if (group.rank() == 2) self.Issue(Watched::Message(Operation::kReceive, 1, count));
    }
    EXPECT_THAT(self.Cause(),
                FailsWith("message 2", "rank 1: send(6 x float32)", "rank 2: recv(7 x float32)"));
  });
}

TEST_P(WatcherTest, DeathIsNamedBeforeACallAndWithinOne) {
  for (const bool within : {false, true}) {
    Run(
        [&](ProcessGroup& group, Watched& self) {
          if (group.rank() != 2 || within) self.Issue(self.AllReduce(1));
          group.Run(Barrier()).IgnoreError();
          if (group.rank() == 2) raise(SIGKILL);
          EXPECT_THAT(self.Cause(), IsFailure(Failure::Kind::kDied, {2}));
        },
        {2});
  }
}

TEST_P(WatcherTest, HostThatIsBlockedInNcclIsGivenUp) {
  Run(
      [](ProcessGroup& group, Watched& self) {
        if (group.rank() == 2) raise(SIGKILL);
        self.progress = Progress::kFinished;
        const Signature call = Watched::Message(Operation::kReceive, 2, 1);
        const CallWatcher::Issue issue(*self.watcher, {&call, 1}, /*batched=*/false);
        EXPECT_THAT(self.Cause(), IsFailure(Failure::Kind::kDied, {2}));
      },
      {2});
}

TEST_P(WatcherTest, RankThatLeavesWithoutMakingACallIsNamed) {
  Run([](ProcessGroup& group, Watched& self) {
    self.Issue(self.AllReduce(1));
    if (group.rank() == 2) return self.watcher->Close(/*finished=*/true);
    self.Issue(self.AllReduce(1));
    EXPECT_THAT(self.Cause(), IsFailure(Failure::Kind::kLeft, {2}));
  });
}

TEST_P(WatcherTest, RankThatHasFinishedIsNotMissed) {
  Run([](ProcessGroup& group, Watched& self) {
    self.Issue(self.AllReduce(1));
    if (group.rank() == 2) {
      self.Issue(Watched::Message(Operation::kSend, 0, 1));
      return self.watcher->Close(/*finished=*/true);
    }
    if (group.rank() == 0) self.Issue(Watched::Message(Operation::kReceive, 2, 1));
    Outlive(group, 2);
    EXPECT_OK(group.failure());
    self.watcher->Close(/*finished=*/true);
  });
}

TEST_P(WatcherTest, DeathAfterTheLastCallIsNoFailure) {
  Run(
      [](ProcessGroup& group, Watched& self) {
        self.progress = Progress::kFinished;
        self.Issue(self.AllReduce(1));
        if (group.rank() == 2) raise(SIGKILL);
        Outlive(group, 2);
        EXPECT_OK(group.failure());
        EXPECT_FALSE(self.given_up());
      },
      {2});
}

TEST_P(WatcherTest, RefusedAndCapturedCallsAreNotCompared) {
  Run([](ProcessGroup& group, Watched& self) {
    const Signature own = self.AllReduce(100 + group.rank());
    if (group.rank() == 1) const CallWatcher::Issue refused(*self.watcher, {&own, 1}, false);
    self.Issue(self.AllReduce(1));
    if (group.rank() == 2) self.watcher->StopComparing(/*replays=*/true);
    self.Issue(group.rank() == 2 ? own : self.AllReduce(2));
    std::this_thread::sleep_for(kPastTheGrace);
    EXPECT_OK(group.Run(Barrier()));
    self.watcher->Close(/*finished=*/true);
    EXPECT_FALSE(self.given_up());
  });
}

INSTANTIATE_TEST_SUITE_P(
    All, WatcherTest,
    ::testing::Values(Placing::OneMachine(3),
                      Placing{"TwoMachines", {.machines = {{0, 1}, {2}}}, ConnectGloo}),
    NameOfPlacing);

// One collective on each of three ranks, as `sign` gives it.
absl::Status Compare(const std::function<Signature(const CallSigner&, int rank)>& sign) {
  const RankNames names(3);
  CallComparison comparison(names, 0);
  for (int rank = 0; rank < 3; ++rank) {
    const Signature signature = sign(CallSigner(rank, 3), rank);
    comparison.Add(rank, {.signature = signature, .number = 1, .hash = DigestOf(signature)}, {});
  }
  return comparison.Verdict({});
}

TEST(ComparisonTest, PartsMustMatchPairByPair) {
  using enum Operation;
  for (const Operation operation : {kAllGather, kGather, kScatter, kReduceScatter, kAllToAll}) {
    const OperationTraits& traits = TraitsOf(operation);
    for (const uint64_t error : {0, 4}) {
      const absl::Status verdict = Compare([&](const CallSigner& signer, int rank) {
        const auto bytes = [&](int from, int to) -> uint64_t {
          return (traits.output_per_rank ? 4 * from : 0) + (traits.input_per_rank ? 16 * to : 0);
        };
        std::vector<uint64_t> given;
        std::vector<uint64_t> taken;
        for (int peer = 0; peer < 3; ++peer) {
          given.push_back(bytes(rank, peer));
          taken.push_back(bytes(peer, rank) + (rank == 1 && peer == 0 ? error : 0));
        }
        return signer.Sign(operation, DType::kFloat32, {}, 1,
                           traits.input_per_rank ? PartSizes{.list = given} : PartSizes{given[0]},
                           traits.output_per_rank ? PartSizes{.list = taken} : PartSizes{taken[0]});
      });
      EXPECT_EQ(verdict.ok(), error == 0) << traits.name << verdict;
    }
  }
}

TEST(ComparisonTest, TakesWhatNcclTakes) {
  const std::vector<uint64_t> list(3, 8);
  EXPECT_OK(Compare([&](const CallSigner& signer, int rank) {
    return signer.Sign(Operation::kAllGather, rank == 0 ? DType::kUint8 : DType::kFloat32, {}, rank,
                       {8}, rank == 1 ? PartSizes{.list = list} : PartSizes{8});
  }));
  EXPECT_THAT(Compare([&](const CallSigner& signer, int rank) {
                return signer.Sign(Operation::kAllReduce,
                                   rank == 1 ? DType::kInt32 : DType::kFloat32, {}, 0, {}, {8});
              }),
              IsFailure(Failure::Kind::kDisagreement, {1}));
}

TEST(ComparisonTest, HashShowsADifferenceThatWasOverwritten) {
  const RankNames names(2);
  CallComparison comparison(names, 0);
  comparison.Add(0, {.number = 1, .hash = 1}, {});
  comparison.Add(0, {.number = 2, .hash = 2}, {});
  comparison.Add(1, {.number = 2, .hash = 3}, {});
  EXPECT_THAT(comparison.Verdict({}), FailsWith("no longer on record"));
}

TEST(ComparisonTest, DoesNotWaitForEveryRank) {
  const RankNames names(3);
  CallComparison comparison(names, 0);
  const Clock::time_point start = Clock::now();
  comparison.Add(1, {.signature = {Operation::kBarrier}, .number = 1, .hash = 1}, start);
  const CallComparison::Lag lag = comparison.FindLag().value_or(CallComparison::Lag());
  EXPECT_EQ(lag.call, "CUDA collective 1, barrier");
  EXPECT_THAT(lag.behind, ::testing::ElementsAre(0, 2));
  EXPECT_EQ(lag.since, start);
  comparison.Add(2, {.number = 1, .hash = 2}, start);
  EXPECT_OK(comparison.Verdict(start));
  EXPECT_THAT(comparison.Verdict(start + CallComparison::kListingWait),
              FailsWith("rank 0: has not come to this call", "rank 1: barrier"));
}

TEST(ComparisonTest, LoneAndBatchedMessagesMayPassEachOther) {
  const RankNames names(2);
  CallComparison comparison(names, 0);
  comparison.Add(1, {.signature = {Operation::kSend}, .number = 1, .hash = 1, .flags = kBatched},
                 {});
  comparison.Add(0, {.signature = {Operation::kReceive, {}, {}, 0, 1}, .number = 1, .hash = 2}, {});
  EXPECT_OK(comparison.Verdict({}));
}

}  // namespace
}  // namespace shoal::testing
