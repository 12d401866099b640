#include "tests/cc/conformance.h"

#include <atomic>
#include <numeric>
#include <thread>
#include <vector>

#include "tests/cc/cases.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

using ::testing::Each;

struct Rank {
  absl::Status Run(Collective collective, Duration timeout = kTestTimeout) const {
    collective.timeout = timeout;
    return group.Run(collective);
  }

  absl::Status Send(Buffer buffer, int peer, int tag = 0) const {
    return group.Send(buffer, peer, tag).Wait();
  }
  absl::Status Receive(Buffer buffer, int peer, int tag = 0) const {
    return group.Receive(buffer, peer, tag).Wait();
  }

  int next() const { return (rank + 1) % size; }
  int previous() const { return (rank + size - 1) % size; }
  bool last() const { return rank == size - 1; }

  ProcessGroup& group;
  int rank;
  int size;
};

void OnEveryRank(const Placing& placing, const std::function<void(const Rank&)>& body) {
  RunPlacing(placing, [&](ProcessGroup& group) { body({group, group.rank(), group.size()}); });
}

std::vector<int> Sequence(size_t count, int first) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

std::string Name(int rank) { return "rank " + std::to_string(rank); }

TEST_P(CommunicatorTest, EveryCollectiveIsRightAtEverySizeAndPlacement) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    uint32_t seed = 0;
    for (const Operation operation : kCollectives) {
      for (const size_t count :
           {0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 63, 64, 65, 255, 256, 257, 1024, 3001}) {
        for (const bool uneven : {false, true}) {
          // All private, all shared, and mixed.
          for (const bool shared : {false, true, r.rank % 2 == 1}) {
            ++seed;
            const Case c({operation, count, static_cast<int>(seed % r.size), uneven, shared, seed},
                         r.rank, r.size);
            ASSERT_OK(r.Run(c.collective()));
            ASSERT_TRUE(c.Right());
          }
        }
      }
    }
  });
}

TEST_P(CommunicatorTest, ReductionsUseEachRanksFactorAndRoundOnce) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    for (const size_t count : {3, 3000}) {
      std::vector<double> scaled(count, r.rank + 1);
      ASSERT_OK(r.Run(AllReduce(scaled, {ReduceOp::kPremulSum, r.rank + 1.0})));
      EXPECT_THAT(scaled, Each(r.size * (r.size + 1) * (2 * r.size + 1) / 6));

      std::vector<int64_t> mean(count, -r.rank);
      ASSERT_OK(r.Run(AllReduce(mean, ReduceOp::kAvg)));
      EXPECT_THAT(mean, Each(-((r.size - 1) / 2)));

      // 256 + 1 is 256 in bfloat16, so a sum that is rounded at each rank never moves.
      constexpr uint16_t k256 = 0x4380;
      constexpr uint16_t kOne = 0x3f80;
      const bool adds_one = r.rank > 0 && r.rank <= (r.size - 1) / 2 * 2;
      std::vector<uint16_t> halves(count, r.rank == 0 ? k256 : adds_one ? kOne : 0);
      ASSERT_OK(r.Run(AllReduce({halves.data(), count, DType::kBFloat16})));
      EXPECT_THAT(halves, Each(k256 + (r.size - 1) / 2));
    }
  });
}

TEST_P(CommunicatorTest, InputMayLieInsideOutput) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    for (const size_t count : {1, 3000}) {
      std::vector<int> all(count * r.size, -1);
      const Buffer own(&all[r.rank * count], count);
      std::iota(&all[r.rank * count], &all[r.rank * count] + count, r.rank * count);
      ASSERT_OK(r.Run(AllGather(own, all)));
      EXPECT_EQ(all, Sequence(all.size(), 0));

      ASSERT_OK(r.Run(AllToAll(all, all)));
      for (size_t i = 0; i < all.size(); ++i) ASSERT_EQ(all[i], r.rank * count + i % count);

      std::iota(all.begin(), all.end(), 0);
      ASSERT_OK(r.Run(ReduceScatter(all, own)));
      for (size_t i = 0; i < all.size(); ++i) {
        ASSERT_EQ(all[i], static_cast<int>(i / count) == r.rank ? i * r.size : i);
      }
    }
  });
}

TEST_P(CommunicatorTest, RankWithNoDataToMoveMayPassAnyDType) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    const bool idle = r.rank == 0;
    std::vector<int64_t> given(r.size, r.rank);
    std::vector<int64_t> taken(r.size, 0);
    std::vector<Buffer> inputs;
    std::vector<Buffer> outputs;
    for (int peer = 0; peer < r.size; ++peer) {
      const size_t count = idle || peer == 0 ? 0 : 1;
      inputs.emplace_back(&given[peer], count, idle ? DType::kFloat32 : DType::kInt64);
      outputs.emplace_back(&taken[peer], count, inputs.back().dtype);
    }
    ASSERT_OK(r.Run(AllToAll(inputs, outputs)));
    for (int peer = 0; peer < r.size; ++peer) EXPECT_EQ(taken[peer], idle ? 0 : peer);
  });
}

TEST_P(CommunicatorTest, CallRefusedByAllLeavesTheGroupWhole) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    std::vector<float> values(2 * r.size + 1, 1);
    EXPECT_THAT(r.Run(AllReduce(values, ReduceOp::kBitAnd)), FailsWith("BAND", "float32"));
    EXPECT_THAT(r.Run(Broadcast(values, r.size)), FailsWith("root"));
    EXPECT_THAT(r.Run(AllGather({&values[1], 2}, Buffer(values.data(), 2 * r.size))),
                FailsWith("overlap"));
    ASSERT_OK(r.Run(AllReduce(values)));
    EXPECT_THAT(values, Each(r.size));
  });
}

TEST_P(CommunicatorTest, DisagreementFailsEveryRankAndWritesNothing) {
  if (GetParam().size() == 1) return;
  struct Change {
    Operation operation;
    std::function<void(CaseSpec&)> before;
    std::function<void(Collective&)> after;
    std::string mention;
  };
  using enum Operation;
  const auto retype = [](Collective& c) {
    c.input.whole.dtype = c.output.whole.dtype = DType::kInt32;
  };
  const std::vector<Change> changes = {
      {kAllReduce, [](CaseSpec& s) { s.count = 7; }, {}, "7 x float32"},
      {kAllGather, [](CaseSpec& s) { s.count = 0; }, {}, "input of 0"},
      {kAllToAll, [](CaseSpec& s) { s.uneven = true, s.seed = 3; }, {}, "input of ["},
      {kAllReduce, [](CaseSpec& s) { s.operation = kBarrier; }, {}, "barrier"},
      {kBroadcast, [](CaseSpec& s) { s.root = 1; }, {}, "root 1"},
      {kReduceScatter, {}, retype, "int32"},
      {kReduce, {}, [](Collective& c) { c.reduction = ReduceOp::kMax; }, "MAX"},
      {kScatter, {}, [](Collective& c) { c.root = -1; }, "the root is -1"},
      {kGather, {}, [](Collective& c) { c.context = 1; }, "coalesced"},
  };
  for (const Change& change : changes) {
    OnEveryRank(GetParam(), [&](const Rank& r) {
      CaseSpec spec = {change.operation, 3000};
      if (r.last() && change.before) change.before(spec);
      const Case c(spec, r.rank, r.size);
      Collective collective = c.collective();
      if (r.last() && change.after) change.after(collective);
      EXPECT_THAT(r.Run(collective), FailsWith("rank 0", Name(r.size - 1), change.mention));
      EXPECT_TRUE(c.Unchanged());
      EXPECT_THAT(r.Run(Barrier()), FailsWith("disagree"));
      if (change.operation == kAllReduce && r.size > 2) {
        EXPECT_THAT(r.group.failure(), IsFailure(Failure::Kind::kDisagreement, {r.size - 1}));
      }
    });
  }
}

TEST_P(CommunicatorTest, TimeoutNamesTheLateRankWhichThenFailsToo) {
  if (GetParam().size() == 1) return;
  OnEveryRank(GetParam(), [](const Rank& r) {
    while (r.last() && r.group.failure().ok())
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    const Case c({Operation::kAllReduce, 3000}, r.rank, r.size);
    EXPECT_THAT(r.Run(c.collective(), std::chrono::seconds(1)),
                FailsWith("timed out", Name(r.size - 1)));
    const std::optional<Failure> failure = Failure::Of(r.group.failure());
    ASSERT_TRUE(failure);
    EXPECT_EQ(failure->kind, Failure::Kind::kTimeout);
    EXPECT_THAT(failure->ranks, ::testing::Contains(r.size - 1));
    EXPECT_EQ(failure->call, 1);
    EXPECT_TRUE(c.Unchanged());
  });
}

TEST_P(CommunicatorTest, AbortEndsEveryRanksPendingWork) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    int value = 0;
    const auto receive = r.group.Receive({&value, 1}, r.previous());
    r.Run(Barrier()).IgnoreError();  // A slow rank may see the abort here already.
    if (r.last()) r.group.Abort("enough");
    EXPECT_THAT(r.Run(Barrier()), FailsWith("enough"));
    r.group.SetDescription("the test's");
    EXPECT_THAT(receive.Wait(), IsFailure(Failure::Kind::kAborted, {r.size - 1}));
    EXPECT_THAT(r.group.failure(), FailsWith("enough", "the test's"));
  });
}

TEST_P(CommunicatorTest, MessagesMatchByTagInAnyOrderAndInOrderWithinATag) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    const std::vector<size_t> counts = {0, 1, 300'001, 17, 140'000, 5};
    std::vector<std::vector<int>> messages;
    std::vector<Work> sends;
    for (int i = 0; i < 6; ++i) messages.push_back(Sequence(counts[i], r.rank + i));
    for (int i = 0; i < 6; ++i) sends.push_back(r.group.Send(messages[i], r.next(), i / 2));
    for (const int i : {4, 5, 2, 0, 3, 1}) {
      std::vector<int> got(counts[i]);
      ASSERT_OK(r.Receive(got, r.previous(), i / 2));
      EXPECT_TRUE(got == Sequence(counts[i], r.previous() + i)) << "message " << i;
    }
    for (const auto& send : sends) EXPECT_OK(send.Wait());
  });
}

TEST_P(CommunicatorTest, AnySourceReportsTheSender) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    ASSERT_OK(r.Send({&r.rank, 1}, 0));
    if (r.rank != 0) return;
    std::set<int> senders;
    for (int i = 0; i < r.size; ++i) {
      int value = -1;
      const auto receive = r.group.Receive({&value, 1}, kAnySource);
      ASSERT_OK(receive.Wait());
      EXPECT_EQ(receive.source(), value);
      senders.insert(value);
    }
    EXPECT_EQ(senders.size(), r.size);
  });
}

TEST_P(CommunicatorTest, SmallSendsEndBeforeTheirReceivesArePosted) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    constexpr int kMessages = 300;  // Of 4 KiB: more than a ring holds.
    for (int i = 0; i < kMessages && r.rank == 0; ++i) {
      const std::vector<int> message = Sequence(1024, i);
      ASSERT_OK(r.Send(message, r.size - 1));
    }
    ASSERT_OK(r.Run(Barrier()));
    for (int i = 0; i < kMessages && r.last(); ++i) {
      std::vector<int> got(1024);
      ASSERT_OK(r.Receive(got, 0));
      ASSERT_TRUE(got == Sequence(1024, i));
    }
  });
}

TEST_P(CommunicatorTest, MessagesArriveWholeAtAnyAlignment) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    for (const size_t bytes : {63, 64, 2049, 4097, 70'001, 600'003}) {
      for (const size_t shift : {1, 48}) {
        const auto make = [&](int sender) {
          std::vector<uint8_t> padded(shift + bytes + 64, 0xff);
          for (size_t i = 0; i < bytes; ++i) padded[shift + i] = 1 + (i + sender) % 251;
          return padded;
        };
        std::vector<uint8_t> sent = make(r.rank);
        std::vector<uint8_t> got(sent.size(), 0xff);
        const Work receive = r.group.Receive({&got[shift], bytes}, r.previous());
        ASSERT_OK(r.Send({&sent[shift], bytes}, r.next()));
        ASSERT_OK(receive.Wait());
        ASSERT_TRUE(got == make(r.previous()) && sent == make(r.rank)) << bytes << " at " << shift;
      }
    }
  });
}

TEST_P(CommunicatorTest, RanksThatAllSendLargeMessagesFirstDoNotDeadlock) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    const std::vector<int> message = Sequence(400'000, r.rank);
    for (int i = 0; i < 2; ++i) ASSERT_OK(r.Send(message, r.next()));
    for (int i = 0; i < 2; ++i) {
      std::vector<int> got(message.size());
      ASSERT_OK(r.Receive(got, r.previous()));
      EXPECT_TRUE(got == Sequence(message.size(), r.previous()));
    }
  });
}

TEST_P(CommunicatorTest, EveryRankOfACycleOfSendersIsFreed) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    // With two large sends each, and then with one rank that does not wait for its own.
    for (const bool waits : {true, r.rank > 0}) {
      const std::vector<int> message = Sequence(50'000, r.rank);
      const std::vector sends = {r.group.Send(message, r.next()),
                                 r.group.Send(message, r.previous(), 1)};
      if (waits) ASSERT_OK(sends[0].Wait());
      ASSERT_OK(r.Run(Barrier()));
      std::vector<int> got(message.size());
      for (const int tag : {0, 1}) {
        const int source = tag == 0 ? r.previous() : r.next();
        ASSERT_OK(r.Receive(got, source, tag));
        EXPECT_TRUE(got == Sequence(message.size(), source));
      }
      for (const Work& send : sends) ASSERT_OK(send.Wait());
    }
  });
}

TEST_P(CommunicatorTest, SmallSendEndsBehindALargeOneThatWaitsForItsReceive) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    std::vector<int> large(2 << 20, r.rank == 0 ? 5 : 0);
    std::vector<int> small(4, r.rank == 0 ? 6 : 0);
    const Work send = r.rank == 0 ? r.group.Send(large, r.size - 1) : Work::Finished({});
    if (r.rank == 0) ASSERT_OK(r.Send(small, r.size - 1));
    ASSERT_OK(r.Run(Barrier()));
    if (r.last() && r.size > 1) {
      ASSERT_OK(r.Receive(large, 0));
      ASSERT_OK(r.Receive(small, 0));
      EXPECT_EQ(std::ranges::count(large, 5), large.size());
      EXPECT_THAT(small, Each(6));
    }
    EXPECT_OK(send.Wait());
  });
}

TEST_P(CommunicatorTest, MessagesAreWholeEitherSideOfEveryThreshold) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    for (const size_t edge : {1, 32, 64, 2048, 32 << 10, 64 << 10, 448 << 10}) {
      for (const size_t bytes : {edge - 1, edge, edge + 1}) {
        std::vector<uint8_t> message(bytes);
        for (size_t i = 0; i < bytes; ++i) message[i] = i % 251;
        // With room to spare, which must stay as it is.
        std::vector<uint8_t> got(bytes + bytes % 2, 255);
        const Work send = r.group.Send(message, r.next());
        ASSERT_OK(r.group.ReceiveWith(got, r.previous(), 0, {.allow_shorter = true}).Wait());
        ASSERT_OK(send.Wait());
        message.resize(got.size(), 255);
        ASSERT_TRUE(got == message) << bytes;
      }
    }
  });
}

TEST_P(CommunicatorTest, SendOfAModestSizeEndsBeforeABarrierAndALargerOneBeforeALaterTag) {
  if (GetParam().size() == 1) return;
  OnEveryRank(GetParam(), [](const Rank& r) {
    const std::vector<int> modest = Sequence(25'000, 1);
    const std::vector<int> large = Sequence(300'000, 2);
    if (r.rank == 0) ASSERT_OK(r.Send(modest, r.size - 1));
    ASSERT_OK(r.Run(Barrier()));
    if (r.rank == 0) {
      ASSERT_OK(r.Send(large, r.size - 1, 1));
      ASSERT_OK(r.Send({}, r.size - 1, 2));
    }
    if (!r.last()) return;
    ASSERT_OK(r.Receive({}, 0, 2));
    for (const int tag : {1, 0}) {
      std::vector<int> got((tag == 1 ? large : modest).size());
      ASSERT_OK(r.Receive(got, 0, tag));
      EXPECT_TRUE(got == (tag == 1 ? large : modest));
    }
  });
}

TEST_P(CommunicatorTest, AnswersAndRunsOfMessagesAreWhole) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    const int peer = r.rank ^ 1;
    int stamp = 0;
    for (int turn = 0; turn < 60 && peer < r.size; ++turn) {
      for (int i = 0; i <= turn % 3; ++i, ++stamp) {
        const std::vector<int> expected =
            Sequence(std::array{9, 16'384, 4097, 8, 700}[stamp % 5], stamp);
        const bool sends = turn % 2 == r.rank % 2;
        std::vector<int> message = sends ? expected : std::vector<int>(expected.size());
        ASSERT_OK(sends ? r.Send(message, peer) : r.Receive(message, peer));
        ASSERT_TRUE(message == expected) << stamp;
      }
    }
  });
}

TEST_P(CommunicatorTest, ShorterMessageMustStillSuitTheDType) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    const std::vector<int> message(2, 1);
    std::vector<uint8_t> bytes(9);
    std::vector<float> floats(9);
    for (int i = 0; i < 2 && r.rank == 0; ++i) r.Send(message, r.size - 1).IgnoreError();
    if (r.last()) {
      EXPECT_OK(r.group.ReceiveWith(bytes, 0, 0, {.allow_shorter = true}).Wait());
      EXPECT_THAT(r.group.ReceiveWith(floats, 0, 0, {.allow_shorter = true}).Wait(),
                  IsFailure(Failure::Kind::kDisagreement,
                            r.size > 1 ? std::vector{0, r.rank} : std::vector{0}));
    }
    EXPECT_THAT(r.Run(Barrier()), FailsWith("disagree"));
  });
}

TEST_P(CommunicatorTest, MessagesProgressWithNobodyWaiting) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    const std::vector<int> message = Sequence(400'000, r.rank);
    std::vector<int> got(message.size());
    const auto receive = r.group.Receive(got, r.previous());
    const auto send = r.group.Send(message, r.next());
    // Unlike done() and OnDone, this does nothing for them.
    const auto ended = std::make_shared<std::atomic<int>>(0);
    for (const Work& work : {receive, send}) work.ReleaseWhenDone([ended] { ++*ended; });
    while (*ended < 2) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_OK(receive.Wait());
    EXPECT_TRUE(got == Sequence(message.size(), r.previous()));
  });
}

TEST_P(CommunicatorTest, ReceiveOfAnotherSizeFailsAndWritesNothing) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    const std::vector<int> message(8, 1);
    std::vector<int> got(4, 0);
    if (r.rank == 0) r.Send(message, r.size - 1).IgnoreError();  // May end either way.
    if (r.last()) {
      EXPECT_THAT(r.Receive(got, 0), FailsWith("8 x int32", "4 x int32"));
    }
    EXPECT_THAT(got, Each(0));
    EXPECT_THAT(r.Run(Barrier()), FailsWith("disagree"));
  });
}

}  // namespace
}  // namespace shoal::testing
