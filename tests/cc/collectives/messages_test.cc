// What messages may cost, and how they end when the usual limits are reached. The conformance suite
// has their matching.

#include <malloc.h>

#include <array>
#include <csignal>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "collectives/gloo/gloo_network.h"
#include "collectives/group/group_context.h"
#include "collectives/messages/message_matcher.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

using std::chrono::milliseconds;

constexpr size_t kMiB = size_t{1} << 20;

class MessagesTest : public ::testing::TestWithParam<Placing> {};

INSTANTIATE_TEST_SUITE_P(Channels, MessagesTest,
                         ::testing::Values(Placing{"Shm", {{{0, 1}}}},
                                           Placing{"Gloo", {{{0}, {1}}}, ConnectGloo}),
                         NameOfPlacing);

// Each round makes every peer active, and then lets most fall quiet and be dropped.
TEST(ManyPeers, NoMessageIsMissedWhileQuietPeersAreDropped) {
  RunGroup(14, [](ProcessGroup& group) {
    const int rank = group.rank();
    const int size = group.size();
    for (int round = 0; round < 12; ++round) {
      const size_t count = std::array<size_t, 3>{1, 5'000, 40'000}[round % 3];
      const std::vector<int> sent(count, 100 * round + rank);
      std::vector received(size, std::vector<int>(count));
      std::vector<Work> works;
      for (int peer = 0; peer < size; ++peer) {
        works.push_back(group.Send({const_cast<int*>(sent.data()), count}, peer));
        works.push_back(group.Receive({received[peer].data(), count}, peer));
      }
      ASSERT_OK(group.Run(Barrier()));
      for (const Work& work : works) ASSERT_OK(work.Wait());
      for (int peer = 0; peer < size; ++peer) ASSERT_EQ(received[peer].back(), 100 * round + peer);

      int token = round;
      if (rank > 0) ASSERT_OK(group.Receive({&token, 1}, kAnySource, 1).Wait());
      ASSERT_EQ(token++, round + rank);
      if (rank + 1 < size) ASSERT_OK(group.Send({&token, 1}, rank + 1, 1).Wait());
    }
  });
}

// Rank 0 has more peers than spare areas, and each ring carries a tiny message first.
TEST(ManyPeers, DataArrivesThroughRingsWithAndWithoutASpareArea) {
  RunGroup(50, [](ProcessGroup& group) {
    for (const size_t count : {1, 30'001, 9, 5'000}) {
      std::vector<int> expected(count);
      std::iota(expected.begin(), expected.end(), static_cast<int>(count));
      for (int peer = 1; peer <= 20; ++peer) {
        if (group.rank() != 0 && group.rank() != peer) continue;
        const int other = peer - group.rank();
        std::vector<int> received(count);
        const Work send = group.Send(expected, other);
        ASSERT_OK(group.Receive(received, other).Wait());
        ASSERT_OK(send.Wait());
        ASSERT_TRUE(received == expected);
      }
    }
  });
}

// Sizes around the traded area's, in both directions at once, so that it changes hands mid-message.
TEST(ShmChannel, MessagesThatInterleaveArriveWhole) {
  for (const int size : {2, 7}) {
    RunGroup(size, [](ProcessGroup& group) {
      if (group.rank() > 1) return;
      const int peer = 1 - group.rank();
      std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same on both ranks.
      for (int round = 0; round < 40; ++round) {
        std::array<std::vector<int>, 4> messages;
        std::array<std::vector<int>, 4> expected;
        std::vector<Work> works;
        for (int tag = 0; tag < 4; ++tag) {
          expected[tag].resize((size_t{8} << random() % 15) + random() % 3 - 1);
          std::iota(expected[tag].begin(), expected[tag].end(), 4 * round + tag);
          const bool sends = random() % 2 == group.rank();
          messages[tag] = sends ? expected[tag] : std::vector<int>(expected[tag].size());
          const Buffer buffer(messages[tag].data(), messages[tag].size());
          works.push_back(sends ? group.Send(buffer, peer, tag) : group.Receive(buffer, peer, tag));
        }
        for (const Work& work : works) ASSERT_OK(work.Wait());
        ASSERT_TRUE(messages == expected) << round;
      }
    });
  }
}

size_t HeapBytes() {
  const struct mallinfo2 info = mallinfo2();
  return info.uordblks + info.hblkhd;
}

TEST_P(MessagesTest, SlowReceiverStaysWithinItsBudgetWhateverIsPosted) {
  for (const size_t bytes : {kEagerBytes, 3 * kEagerBytes, 4 * kMiB}) {
    RunPlacing(GetParam(), [bytes](ProcessGroup& group) {
      const size_t count = 600 * kMiB / bytes;
      std::vector<char> message(bytes, group.rank() == 0 ? 7 : 0);
      int control = 1 - group.rank();
      if (group.rank() == 0) {
        std::vector<Work> sends;
        for (size_t i = 0; i < count; ++i) sends.push_back(group.Send(message, 1, 1));
        ASSERT_OK(group.Send({&control, 1}, 1, 2).Wait());
        for (const Work& send : sends) ASSERT_OK(send.Wait());
        ASSERT_OK(group.Send({}, 1, 3).Wait());
        return;
      }
      const size_t before = HeapBytes();
      const Work last = group.Receive({}, 0, 3);
      // This one is behind all of them.
      ASSERT_OK(group.Receive({&control, 1}, 0, 2).Wait());
      EXPECT_EQ(control, 1);
      for (size_t i = 0; i < count; ++i) {
        if (i % 64 == 0) ASSERT_LT(HeapBytes(), before + MessageMatcher::kBudgetBytes + 8 * kMiB);
        message.back() = 0;
        ASSERT_OK(group.Receive(message, 0, 1).Wait());
        ASSERT_EQ(message.back(), 7);
      }
      EXPECT_OK(last.Wait());
    });
  }
}

TEST_P(MessagesTest, SmallSendsEndUpToTheBudgetAndAgainOnceThereIsRoom) {
  RunPlacing(GetParam(), [](ProcessGroup& group) {
    constexpr int kFit = MessageMatcher::kBudgetBytes / kEagerBytes * 99 / 100;
    std::vector<int> message(kEagerBytes / sizeof(int));
    const auto move = [&](int first, int count) {
      for (int i = first; i < first + count; ++i) {
        message[0] = group.rank() == 0 ? i : -1;
        ASSERT_OK((group.rank() == 0 ? group.Send(message, 1) : group.Receive(message, 0)).Wait());
        ASSERT_EQ(message[0], i);
      }
    };
    if (group.rank() == 0) move(0, kFit);
    ASSERT_OK(group.Run(Barrier()));
    // The sender is held back now, until the receiver has taken as many as it sends more.
    if (group.rank() == 1) std::this_thread::sleep_for(milliseconds(100));
    group.rank() == 0 ? move(kFit, 200) : move(0, 200);
    ASSERT_OK(group.Run(Barrier()));
    if (group.rank() == 1) move(200, kFit);
  });
}

TEST_P(MessagesTest, RanksThatWaitInSendsToEachOtherMayExceedTheBudget) {
  RunPlacing(GetParam(), [](ProcessGroup& group) {
    std::vector<char> message(MessageMatcher::kBudgetBytes + kMiB, group.rank());
    std::vector<char> got(message.size());
    const int peer = 1 - group.rank();
    for (const bool waits : {true, group.rank() == 0}) {
      const Work send = group.Send(message, peer);
      if (waits) ASSERT_OK(send.Wait());
      // What is in the heap now leaves the small ones their own budget.
      for (int i = 0; i < 3; ++i) {
        ASSERT_OK(group.Send({}, peer, 1).Wait());
        std::this_thread::sleep_for(milliseconds(5));
      }
      ASSERT_OK(group.Run(Barrier()));
      ASSERT_OK(group.Receive(got, peer).Wait());
      for (int i = 0; i < 3; ++i) ASSERT_OK(group.Receive({}, peer, 1).Wait());
      ASSERT_OK(send.Wait());
    }
    EXPECT_EQ(std::ranges::count(got, peer), got.size());
  });
}

TEST_P(MessagesTest, SendsThatAreOnlyPolledKeepToTheBudgetAndSleep) {
  for (const size_t bytes : {kEagerBytes, 8 * kMiB}) {
    RunPlacing(GetParam(), [bytes](ProcessGroup& group) {
      std::vector<char> message(bytes);
      std::vector<char> got(bytes);
      std::vector<Work> sends;
      const size_t before = HeapBytes();
      for (size_t i = 0; i < 160 * kMiB / bytes; ++i) {
        sends.emplace_back(group.Send(message, 1 - group.rank())).done();
      }
      // However long the first 64 MiB take to move, the rank then falls quiet.
      double busy_seconds = 1;
      for (int window = 0; window < 60 && (window < 3 || busy_seconds >= 0.12); ++window) {
        const double start = CpuSeconds();
        std::this_thread::sleep_for(milliseconds(300));
        busy_seconds = CpuSeconds() - start;
      }
      EXPECT_LT(busy_seconds, 0.12);
      EXPECT_LT(HeapBytes(), before + MessageMatcher::kBudgetBytes + 8 * kMiB);
      ASSERT_OK(group.Run(Barrier()));
      for (size_t i = 0; i < sends.size(); ++i)
        ASSERT_OK(group.Receive(got, 1 - group.rank()).Wait());
      for (const Work& send : sends) ASSERT_OK(send.Wait());
    });
  }
}

// Ten times as many take a hundred times as long if each is looked for in a list.
TEST_P(MessagesTest, MatchingIsLinear) {
  RunPlacing(GetParam(), [](ProcessGroup& group) {
    const auto seconds_for = [&](int count, bool posted_first) {
      std::vector<int> values(count);
      std::vector<Work> works;
      const double start = CpuSeconds();
      if (posted_first == (group.rank() == 0)) EXPECT_OK(group.Run(Barrier()));
      for (int i = 0; i < count; ++i) {
        const int tag = group.rank() == 0 ? values[i] = i : count - 1 - i;
        const Buffer one(&values[tag], 1);
        works.push_back(group.rank() == 0 ? group.Send(one, 1, tag) : group.Receive(one, 0, tag));
      }
      if (posted_first != (group.rank() == 0)) EXPECT_OK(group.Run(Barrier()));
      for (const Work& work : works) EXPECT_OK(work.Wait());
      for (int i = 0; i < count; ++i) EXPECT_EQ(values[i], i);
      return CpuSeconds() - start;
    };
    for (const bool posted_first : {true, false}) {
      const double few = seconds_for(5000, posted_first);
      EXPECT_LT(seconds_for(50'000, posted_first), 30 * few + 1);
    }
  });
}

TEST_P(MessagesTest, MessageOutlivesItsSender) {
  const auto body = [](ProcessGroup& group) {
    std::vector<int> message(kEagerBytes / sizeof(int), 1 - group.rank());
    if (group.rank() == 0) {
      ASSERT_OK(group.Send(message, 1).Wait());
      raise(SIGKILL);
    }
    while (group.context().CheckPresence(0).ok()) std::this_thread::sleep_for(milliseconds(5));
    ASSERT_OK(group.Receive(message, 0).Wait());
    EXPECT_THAT(message, ::testing::Each(1));
    EXPECT_THAT(group.Receive(message, 0).Wait(), IsFailure(Failure::Kind::kDied, {0}));
  };
  RunPlacing(GetParam(), body, {0});
}

// Waking every 10 ms for each group takes 22% and 10% of a core.
TEST_P(MessagesTest, IdleGroupsWithAReceivePostedSleep) {
  const std::string path = FreshPath();
  RunProcesses(2, [&](int rank) {
    std::vector<std::unique_ptr<ProcessGroup>> groups;
    std::vector<Work> receives;
    for (int i = 0; i < (GetParam().network == nullptr ? 300 : 40); ++i) {
      groups.push_back(JoinGroup(path + std::to_string(i), rank, GetParam()));
      ASSERT_NE(groups.back(), nullptr);
      receives.push_back(groups.back()->Receive({}, 1 - rank));
    }
    std::this_thread::sleep_for(milliseconds(700));
    const double before = CpuSeconds();
    std::this_thread::sleep_for(milliseconds(1500));
    const double share = (CpuSeconds() - before) / 1.5;
    std::printf("%zu groups take %.2f%% of a core\n", groups.size(), 100 * share);
    EXPECT_LT(share, 0.04);
    for (const auto& group : groups) ASSERT_OK(group->Send({}, 1 - rank).Wait());
    for (const Work& receive : receives) ASSERT_OK(receive.Wait());
  });
}

}  // namespace
}  // namespace shoal::testing
