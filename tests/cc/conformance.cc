#include "tests/cc/conformance.h"

#include <numeric>
#include <thread>
#include <vector>

#include "rendezvous/file_store.h"
#include "tests/cc/cases.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

using ::testing::Each;

struct Rank {
  absl::Status Run(const Collective& collective, Duration timeout = kTestTimeout) const {
    return communicator.Run(Call(collective, rank, size, timeout)).status();
  }

  std::shared_ptr<Transfer> Post(Operation operation, Buffer buffer, int peer, int tag = 0) const {
    auto transfer = std::make_shared<Transfer>(operation, buffer, peer, tag);
    communicator.Post(transfer);
    return transfer;
  }

  absl::Status Wait(const std::shared_ptr<Transfer>& transfer) const {
    transfer->Expect(kTestTimeout);
    communicator.Drive(*transfer, Deadline::Never());
    transfer->AwaitUninterruptibly();
    return transfer->status();
  }

  absl::Status Send(Buffer buffer, int peer, int tag = 0) const {
    return Wait(Post(Operation::kSend, buffer, peer, tag));
  }
  absl::Status Receive(Buffer buffer, int peer, int tag = 0) const {
    return Wait(Post(Operation::kReceive, buffer, peer, tag));
  }

  int next() const { return (rank + 1) % size; }
  int previous() const { return (rank + size - 1) % size; }
  bool last() const { return rank == size - 1; }

  Communicator& communicator;
  int rank;
  int size;
};

void OnEveryRank(const Placing& placing, const std::function<void(const Rank&)>& body) {
  RunRanks(placing.size, [&, path = FreshPath()](int rank) {
    const auto store = FileStore::Open(path, placing.size);
    ASSERT_OK(store);
    const auto rendezvous =
        Rendezvous::Join(**store, rank, RankNames(placing.size), "", kTestTimeout);
    ASSERT_OK(rendezvous);
    const auto communicator = placing.create(**store, **rendezvous);
    ASSERT_OK(communicator);
    body({**communicator, rank, placing.size});
    EXPECT_OK((*communicator)->FinishTransfers(kTestTimeout, Deadline::Never()));
  });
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
  if (GetParam().size == 1) return;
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
    });
  }
}

TEST_P(CommunicatorTest, TimeoutNamesTheLateRankWhichThenFailsToo) {
  if (GetParam().size == 1) return;
  OnEveryRank(GetParam(), [](const Rank& r) {
    while (r.last() && r.communicator.failure().ok())
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    const Case c({Operation::kAllReduce, 3000}, r.rank, r.size);
    EXPECT_THAT(r.Run(c.collective(), std::chrono::milliseconds(300)),
                FailsWith("timed out", Name(r.size - 1)));
    EXPECT_TRUE(c.Unchanged());
  });
}

TEST_P(CommunicatorTest, AbortEndsEveryRanksPendingWork) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    int value = 0;
    const auto receive = r.Post(Operation::kReceive, {&value, 1}, r.previous());
    r.Run(Barrier()).IgnoreError();  // A slow rank may see the abort here already.
    if (r.last()) r.communicator.Abort(absl::AbortedError("enough"));
    EXPECT_THAT(r.Run(Barrier()), FailsWith("enough"));
    EXPECT_THAT(r.Wait(receive), FailsWith("enough"));
  });
}

TEST_P(CommunicatorTest, MessagesMatchByTagInAnyOrderAndInOrderWithinATag) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    const std::vector<size_t> counts = {0, 1, 300'001, 17, 140'000, 5};
    std::vector<std::vector<int>> messages;
    std::vector<std::shared_ptr<Transfer>> sends;
    for (int i = 0; i < 6; ++i) messages.push_back(Sequence(counts[i], r.rank + i));
    for (int i = 0; i < 6; ++i)
      sends.push_back(r.Post(Operation::kSend, messages[i], r.next(), i / 2));
    for (const int i : {4, 5, 2, 0, 3, 1}) {
      std::vector<int> got(counts[i]);
      ASSERT_OK(r.Receive(got, r.previous(), i / 2));
      EXPECT_TRUE(got == Sequence(counts[i], r.previous() + i)) << "message " << i;
    }
    for (const auto& send : sends) EXPECT_OK(r.Wait(send));
  });
}

TEST_P(CommunicatorTest, AnySourceReportsTheSender) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    ASSERT_OK(r.Send({&r.rank, 1}, 0));
    if (r.rank != 0) return;
    std::set<int> senders;
    for (int i = 0; i < r.size; ++i) {
      int value = -1;
      const auto receive = r.Post(Operation::kReceive, {&value, 1}, kAnySource);
      ASSERT_OK(r.Wait(receive));
      EXPECT_EQ(receive->peer, value);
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

TEST_P(CommunicatorTest, MessagesProgressWithNobodyWaiting) {
  OnEveryRank(GetParam(), [](const Rank& r) {
    const std::vector<int> message = Sequence(400'000, r.rank);
    std::vector<int> got(message.size());
    const auto receive = r.Post(Operation::kReceive, got, r.previous());
    const auto send = r.Post(Operation::kSend, message, r.next());
    ASSERT_OK(receive->Await(Deadline::After(kTestTimeout)));
    ASSERT_OK(send->Await(Deadline::After(kTestTimeout)));
    EXPECT_OK(receive->status());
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
