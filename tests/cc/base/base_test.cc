#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <memory>

#include "base/deadline.h"
#include "base/event_count.h"
#include "base/fork.h"
#include "base/mapping.h"
#include "base/status.h"
#include "base/thread.h"
#include "base/token.h"
#include "base/unique_fd.h"
#include "base/wire.h"
#include "gmock/gmock.h"
#include "tests/cc/ranks.h"

namespace shoal {
namespace {

using namespace std::chrono_literals;
using testing::RunProcesses;

Mapping SharedPage() {
  const UniqueFd file(memfd_create("test", MFD_CLOEXEC));
  EXPECT_EQ(ftruncate(file.get(), 4096), 0);
  return Mapping::Create(file.get(), 4096).value();
}

bool IsOpen(int fd) { return fcntl(fd, F_GETFD) >= 0; }

TEST(EventCountTest, LosesNoWakeUpBetweenProcesses) {
  struct Shared {
    EventCount event;
    std::atomic<int> turn;
  };
  const Mapping page = SharedPage();
  Shared& shared = *std::construct_at(reinterpret_cast<Shared*>(page.data()));
  constexpr int kTurns = 6000;
  RunProcesses(3, [&](int rank) {
    // One lost wake-up would use all of this.
    const Deadline deadline = Deadline::After(100s);
    for (int turn = rank; turn < kTurns; turn += 3) {
      for (uint32_t key = shared.event.PrepareWait(); shared.turn != turn;
           key = shared.event.PrepareWait()) {
        shared.event.Wait(key, deadline.Remaining());
        ASSERT_FALSE(deadline.Expired());
      }
      ++shared.turn;
      shared.event.Notify();
    }
  });
  EXPECT_EQ(shared.turn, kTurns);
}

TEST(EventCountTest, WaitEndsAtItsLimitOrAtAnEarlierNotify) {
  const Deadline deadline = Deadline::After(60s);
  EventCount event;
  event.Wait(event.PrepareWait(), 1ms);
  const uint32_t key = event.PrepareWait();
  event.Notify();
  event.Wait(key, 60s);
  EXPECT_FALSE(deadline.Expired());
}

TEST(DeadlineTest, TakesAnyTimeout) {
  EXPECT_EQ(Deadline::After(kForever), Deadline::Never());
  EXPECT_FALSE(Deadline::Never().Expired());
  for (const Duration past : {Duration::zero(), Duration(-1s)}) {
    EXPECT_TRUE(Deadline::After(past).Expired());
    EXPECT_EQ(Deadline::After(past).Remaining(), Duration::zero()) << past.count();
  }
  EXPECT_EQ(FormatDuration(1500ms), "1.5s");
}

TEST(ForkTest, ChildKnowsWhatItInherited) {
  const ProcessStamp stamp;
  PerProcess<std::string>() = "parent";
  RunProcesses(1, [&](int) {
    EXPECT_TRUE(stamp.inherited());
    EXPECT_FALSE(ProcessStamp().inherited());
    EXPECT_EQ(PerProcess<std::string>(), "");
  });
  EXPECT_FALSE(stamp.inherited());
  EXPECT_EQ(PerProcess<std::string>(), "parent");
}

TEST(ForkTest, ChildClosesAnUninheritedDescriptorExactlyOnce) {
  UninheritedFd fd = UninheritedFd::Open([] { return memfd_create("test", 0); });
  const int number = fd.get();
  RunProcesses(1, [&](int) {
    EXPECT_FALSE(fd.valid());
    EXPECT_FALSE(IsOpen(number));
    ASSERT_EQ(dup2(STDERR_FILENO, number), number);
    fd = {};
    EXPECT_TRUE(IsOpen(number));
  });
  EXPECT_TRUE(IsOpen(number));
  fd = {};
  EXPECT_FALSE(IsOpen(number));
}

TEST(StatusTest, SaysWhatFailedAndWhatToDo) {
  errno = EMFILE;
  const absl::Status status = Annotate("joining", ErrnoError("opening"));
  EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
  EXPECT_THAT(status.ToString(), ::testing::ContainsRegex("joining: opening: .*ulimit -n"));
  EXPECT_OK(Annotate("joining", absl::OkStatus()));
}

TEST(StatusTest, AnnotationKeepsPayloads) {
  absl::Status status = absl::UnavailableError("gone");
  status.SetPayload("rank", absl::Cord("3"));
  EXPECT_EQ(Annotate("joining", status).GetPayload("rank"), "3");
}

TEST(ThreadTest, OnlyTheNewThreadBlocksSignals) {
  const auto blocks_interrupts = [] {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    return sigismember(&blocked, SIGINT) == 1;
  };
  const bool before = blocks_interrupts();
  StartThread("test", [&] { EXPECT_TRUE(blocks_interrupts()); }).value().join();
  EXPECT_EQ(blocks_interrupts(), before);
}

TEST(TokenTest, ForksDrawDifferentTokens) {
  const Mapping page = SharedPage();
  auto* const tokens = reinterpret_cast<Token*>(page.data());
  RunProcesses(2, [&](int rank) { tokens[rank] = Token::Random(); });
  EXPECT_NE(tokens[0], tokens[1]);
  EXPECT_EQ((Token{1, 0xab}.ToHex()), "000000000000000100000000000000ab");
}

TEST(WireTest, DecodesExactlyWhatWasEncoded) {
  const std::string sent("a\0b", 3);
  const std::string bytes = Encode(int32_t{-5}, sent, Token{1, 2});
  int32_t number = 0;
  std::string text;
  Token token;
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(Decode(bytes.substr(0, size), number, text, token)) << size;
  }
  EXPECT_FALSE(Decode(bytes + "x", number, text, token));
  EXPECT_FALSE(Decode(Encode(UINT32_MAX), text));
  ASSERT_TRUE(Decode(bytes, number, text, token));
  EXPECT_EQ(number, -5);
  EXPECT_EQ(text, sent);
  EXPECT_EQ(token, (Token{1, 2}));
}

}  // namespace
}  // namespace shoal
