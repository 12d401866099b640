// Blocks that cross between processes.

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <deque>
#include <vector>

#include "absl/strings/match.h"
#include "allocator/allocator.h"
#include "allocator/placement.h"
#include "base/unique_fd.h"
#include "base/wire.h"
#include "tests/cc/blocks.h"

namespace shoal::testing {
namespace {

// One end of a conversation.
class Line {
 public:
  Line() = default;
  explicit Line(int socket) : socket_(socket) {}

  void Say(const std::string& text = "!") const {
    ASSERT_GT(send(socket_.get(), text.data(), text.size(), MSG_NOSIGNAL), 0);
  }
  // Empty once the other end has gone.
  std::string Hear() const {
    std::string text(256, '\0');
    text.resize(std::max<ssize_t>(recv(socket_.get(), text.data(), text.size(), 0), 0));
    return text;
  }
  void Send(const BlockRef& block) const { Say(Export(block->data).value()); }
  BlockRef Receive() const { return Import(Hear(), Patiently()).value(); }

 private:
  UniqueFd socket_;
};

// A forked process that runs `body` and then lingers until it is killed.
class Peer : public Line {
 public:
  explicit Peer(const std::function<void(const Line&)>& body) {
    std::array<int, 2> ends = {};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    Line::operator=(Line(ends[0]));
    const Line theirs(ends[1]);
    std::fflush(nullptr);
    pid_ = fork();
    if (pid_ != 0) return;
    alarm(120);
    body(theirs);
    std::fflush(nullptr);
    theirs.Say(::testing::Test::HasFailure() ? "failed" : "done");
    while (true) pause();
  }
  ~Peer() { Kill(); }

  void AwaitDone() const { EXPECT_EQ(Hear(), "done"); }
  void Kill() {
    if (pid_ <= 0) return;
    kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

 private:
  pid_t pid_;
};

TEST(Sharing, ReceiverPinsABlockUntilItDropsItOrDies) {
  InFreshProcess([] {
    Peer receiver([](const Line& line) {
      BlockRef dropped = line.Receive();
      static const BlockRef kept = line.Receive();
      line.Hear();
      EXPECT_TRUE(Holds(dropped, 1));
      EXPECT_TRUE(Holds(kept, 2));
    });
    receiver.Send(Filled(kMiB, 1));
    receiver.Send(Filled(2 * kMiB, 2));
    EXPECT_EQ(GetAllocatorStats().lent_bytes, 3 * kMiB);
    Filled(kMiB, 9);
    EmptyCache();
    receiver.Say();
    receiver.AwaitDone();
    EXPECT_EQ(GetAllocatorStats().lent_bytes, 2 * kMiB);
    receiver.Kill();
    EXPECT_EQ(GetAllocatorStats().lent_bytes, 0U);
  });
}

TEST(Sharing, BlockOutlivesItsSenderAndCanBePassedOn) {
  InFreshProcess([] {
    Peer third([](const Line& line) {
      EXPECT_TRUE(absl::IsNotFound(Import(line.Hear(), Patiently()).status()));
      EXPECT_TRUE(Holds(line.Receive(), 5));
    });
    Peer sender([](const Line& line) {
      for (const int value : {5, 6, 7}) line.Send(Filled(1001, value));
    });
    BlockRef block = sender.Receive();
    const std::string late = sender.Hear();
    const std::string late_and_unmapped = sender.Hear();
    sender.Kill();
    EXPECT_TRUE(absl::StrContains(Import(late, Patiently()).status().message(), "died before"));
    EXPECT_TRUE(Locate(block->data, 1001).has_value());

    const std::string ticket = Export(block->data).value();
    block = nullptr;
    EmptyCache();
    EXPECT_TRUE(absl::IsDeadlineExceeded(AwaitImports(Deadline::After({}))));
    third.Say(late_and_unmapped);
    third.Say(ticket);
    EXPECT_OK(AwaitImports(Patiently()));
    third.AwaitDone();
    EXPECT_TRUE(Eventually([] { return ListOpenSegments().count == 0; }));
  });
}

TEST(Sharing, RefusesDamagedAndUsedTickets) {
  InFreshProcess([] {
    const Peer sender([](const Line& line) {
      line.Send(Filled(64, 1));
      line.Hear();
      EmptyCache();
    });
    const std::string ticket = sender.Hear();
    for (size_t bit = 0; bit < ticket.size() * 8; ++bit) {
      std::string damaged = ticket;
      damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << bit % 8));
      ASSERT_TRUE(absl::IsInvalidArgument(Import(damaged, Patiently()).status()));
      ASSERT_TRUE(absl::IsInvalidArgument(Import(ticket.substr(0, bit / 8), Patiently()).status()));
    }
    EXPECT_TRUE(Holds(Import(ticket, Patiently()).value(), 1));
    EXPECT_TRUE(absl::IsFailedPrecondition(Import(ticket, Patiently()).status()));
    sender.Say();
    sender.AwaitDone();
    EXPECT_TRUE(absl::IsFailedPrecondition(Import(ticket, Patiently()).status()));
  });
}

TEST(Sharing, RefusesAnotherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  InFreshProcess([] {
    const Peer stranger([](const Line& line) {
      ASSERT_EQ(setuid(65534), 0);
      EXPECT_TRUE(absl::IsPermissionDenied(Import(line.Hear(), Patiently()).status()));
    });
    stranger.Send(Filled(64, 1));
    stranger.AwaitDone();
  });
}

TEST(Sharing, ThousandsOfBlocksTakeFewDescriptors) {
  InFreshProcess([] {
    const rlimit limit = {32, 32};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    const Peer sender([](const Line& line) {
      for (int i = 0; i < 5000; ++i) line.Send(Filled(i % 50 == 0 ? 300 * kKiB : 4 * kKiB, i));
    });
    std::vector<BlockRef> blocks;
    for (int i = 0; i < 5000; ++i) blocks.push_back(sender.Receive());
    for (int i = 0; i < 5000; ++i) ASSERT_TRUE(Holds(blocks[i], i));
  });
}

// The owner sweeps as fast as it can while references hop between records.
TEST(Sharing, BlockThatIsPassedAroundIsNeverReused) {
  InFreshProcess([] {
    const Peer juggler([](const Line& line) {
      std::deque<BlockRef> blocks;
      for (int i = 0; i < 100; ++i) blocks.push_back(line.Receive());
      for (int hop = 0; hop < 20000; ++hop) {
        const std::string ticket = Export(blocks.front()->data).value();
        blocks.pop_front();
        blocks.push_back(Import(ticket, Patiently()).value());
      }
      blocks.front()->data[0] = std::byte{1};
      line.Hear();
    });
    const std::byte* first = nullptr;
    for (int i = 0; i < 100; ++i) {
      const BlockRef block = Filled(256, 0);
      if (i == 0) first = block->data;
      juggler.Send(block);
    }
    while (__atomic_load_n(reinterpret_cast<const char*>(first), __ATOMIC_RELAXED) == 0) {
      ASSERT_EQ(GetAllocatorStats().lent_bytes, 100 * 256U);
    }
    juggler.Say();
    juggler.AwaitDone();
    EXPECT_EQ(GetAllocatorStats().lent_bytes, 0U);
  });
}

void ReadImportOnAStream(bool record) {
  const Peer owner([record](const Line& line) {
    const std::byte* data = nullptr;
    {
      const BlockRef block = Filled(kMiB, 1);
      data = block->data;
      line.Send(block);
    }
    line.Hear();
    const BlockRef next = Filled(kMiB, 2);
    line.Say();
    line.Hear();
    if (record) {
      EXPECT_TRUE(Eventually([] { return GetAllocatorStats().lent_bytes == 0; }));
      EXPECT_EQ(Filled(kMiB, 3)->data, data);
    }
  });
  const Stream stream = Stream::Host();
  Gate gate(stream);
  std::byte seen = {};
  BlockRef block = owner.Receive();
  ASSERT_OK(stream.Enqueue([&seen, data = block->data] {
    seen = *data;
    return absl::OkStatus();
  }));
  if (record) RecordStream(block->data, stream);
  block = nullptr;
  if (record) EmptyCache();
  owner.Say();
  owner.Hear();
  gate.Open();
  ASSERT_OK(stream.Record().Synchronize(Patiently()));
  EXPECT_EQ(seen, record ? std::byte{1} : std::byte{2});
  owner.Say();
  owner.AwaitDone();
}

TEST(RecordStream, KeepsAnImportFromItsOwner) {
  InFreshProcess([] { ReadImportOnAStream(/*record=*/true); });
  InFreshProcess([] { ReadImportOnAStream(/*record=*/false); });
}

TEST(Fork, ChildHoldsWhatItInheritsAndNothingElse) {
  InFreshProcess([] {
    BlockRef dropped = Filled(kMiB, 1);
    BlockRef kept = Filled(2 * kMiB, 2);
    Filled(4 * kMiB, 0);
    Peer child([&](const Line& line) {
      const BlockRef own = Filled(4 * kMiB, 3);
      line.Say();
      line.Hear();
      EXPECT_TRUE(Holds(own, 3));
      EXPECT_TRUE(Holds(dropped, 1));
      dropped = nullptr;
      line.Send(kept);
    });
    const std::byte* const kept_data = kept->data;
    dropped = kept = nullptr;
    child.Hear();
    Filled(4 * kMiB, 9);
    Filled(kMiB, 9);
    child.Say();
    EXPECT_EQ(child.Receive()->data, kept_data);
    child.AwaitDone();
    EXPECT_EQ(GetAllocatorStats().lent_bytes, 2 * kMiB);
    child.Kill();
    EXPECT_EQ(GetAllocatorStats().lent_bytes, 0U);
  });
}

TEST(Fork, InheritedImportStaysPinnedWhenTheParentLetsGo) {
  InFreshProcess([] {
    const Peer owner([](const Line& line) {
      line.Send(Filled(kMiB, 1));
      line.Hear();
      EXPECT_EQ(GetAllocatorStats().lent_bytes, kMiB);
      line.Say();
      line.Hear();
      EXPECT_EQ(GetAllocatorStats().lent_bytes, 0U);
    });
    BlockRef block = owner.Receive();
    Peer child([](const Line&) {});
    block = nullptr;
    EmptyCache();
    owner.Say();
    owner.Hear();
    child.Kill();
    owner.Say();
    owner.AwaitDone();
  });
}

TEST(Fork, IsSafeWhileOtherThreadsAllocate) {
  InFreshProcess([] {
    std::atomic<bool> done = false;
    RunThreads(3, [&](int thread) {
      for (size_t step = 0; thread != 0 && !done; ++step) {
        const std::string ticket = Export(Filled(step * 7919 % (100 * kKiB), thread)->data).value();
        ASSERT_TRUE(Holds(Import(ticket, Patiently()).value(), thread));
        if (step % 16 == 0) EmptyCache();
      }
      for (int round = 0; thread == 0 && round < 30; ++round) {
        BlockRef block = Filled(4 * kKiB, round + 10);
        const Peer child([&](const Line& line) {
          line.Hear();
          EXPECT_TRUE(Holds(block, round + 10));
        });
        block = nullptr;
        EmptyCache();
        Filled(4 * kKiB, 0);
        child.Say();
        child.AwaitDone();
      }
      done = true;
    });
    EXPECT_EQ(GetAllocatorStats().lent_bytes, 0U);
  });
}

TEST(View, IsBoundsCheckedAndUnmappedWhenTheOwnerRetiresOrDies) {
  InFreshProcess([] {
    Peer owner([](const Line& line) {
      for (int value = 1; value <= 2; ++value) {
        EmptyCache();
        if (value == 2) line.Hear();
        const BlockRef block = Filled(kMiB, 0);
        block->data[77] = static_cast<std::byte>(value);
        line.Say(Encode(Locate(block->data + 77, 100).value_or(Placement())));
        line.Hear();
      }
    });
    for (int value = 1; value <= 2; ++value) {
      Placement placement;
      ASSERT_TRUE(Decode(owner.Hear(), placement));
      std::shared_ptr<const std::byte> view = View(placement, 100, Patiently()).value();
      EXPECT_TRUE(absl::IsOutOfRange(View(placement, SIZE_MAX - 7, Patiently()).status()));
      if (value == 2) owner.Kill();
      EmptyCache();
      EXPECT_EQ(*view, static_cast<std::byte>(value));
      EXPECT_EQ(View(placement, 100, Deadline::After({})).value(), view);
      view = nullptr;
      if (value == 1) owner.Say();
      EXPECT_TRUE(Eventually([] { return ListOpenSegments().count == 0; }));
      if (value == 1) owner.Say();
    }
  });
}

}  // namespace
}  // namespace shoal::testing
