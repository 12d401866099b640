// What a blocking call, and a long wait, may cost.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <list>
#include <thread>

#include "absl/base/config.h"
#include "base/event_count.h"
#include "base/interrupt.h"
#include "collectives/group/backoff.h"
#include "collectives/group/failure_detector.h"
#include "collectives/group/group_context.h"
#include "tests/cc/cases.h"
#include "tests/cc/groups.h"

namespace {
thread_local size_t allocations = 0;
}  // namespace

void* operator new(size_t size) {
  ++allocations;
  return std::malloc(size);
}
[[gnu::noinline]] void operator delete(void* pointer) noexcept { std::free(pointer); }
[[gnu::noinline]] void operator delete(void* pointer, size_t /*size*/) noexcept {
  std::free(pointer);
}

namespace shoal::testing {
namespace {

TEST(HotPath, BlockingCallAllocatesNothing) {
  RunGroup(3, [](ProcessGroup& group) {
    for (const Operation operation : kCollectives) {
      for (const size_t count : {2, 1000, 400'000}) {
        for (const bool uneven : {false, true}) {
          const Case c({operation, count, 1, uneven}, group.rank(), 3);
          const size_t before = allocations;
          const absl::Status status = group.Run(c.collective());
          EXPECT_EQ(allocations, before) << NameOf(operation) << " of " << count;
          ASSERT_OK(status);
        }
      }
    }
  });
}

volatile sig_atomic_t system_calls = 0;

// From now on this thread's system calls are counted, and do nothing. sched_yield is let through,
// as ranks that outnumber the cores are meant to call it.
void CountSystemCalls() {
  struct sigaction action = {};
  action.sa_handler = [](int) { system_calls = system_calls + 1; };
  ASSERT_EQ(sigaction(SIGSYS, &action, nullptr), 0);
  std::array<sock_filter, 6> filter = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 3, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigreturn, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sched_yield, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program = {filter.size(), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

// A peer that is descheduled makes a rank sleep. So each call is made until both have kept up.
TEST(HotPath, BlockingCallMakesNoSystemCallWhilePeersKeepUp) {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  GTEST_SKIP() << "instrumented ranks are too slow to keep up; the optimised build runs this";
#endif
  RunProcesses(2, [path = FreshPath()](int rank) {
    const auto group = JoinGroup(path, rank, 2);
    ASSERT_NE(group, nullptr);
    std::list<Case> cases;
    for (const Operation operation : kCollectives) {
      for (const size_t count : {2, 1000, 40'000})
        cases.emplace_back(CaseSpec{operation, count}, rank, 2);
    }
    CountSystemCalls();
    int status = 0;
    for (const Case& c : cases) {
      int made = 1;
      for (int tries = 0; tries < 3000 && made > 0 && status == 0; ++tries) {
        system_calls = 0;
        if (!group->Run(c.collective()).ok()) status = 1;
        made = system_calls;
        if (!group->Run(AllReduce({&made, 1})).ok()) status = 1;
      }
      if (made > 0) status = 2;
    }
    syscall(SYS_exit_group, status);
  });
}

// The bound is five times the promise, and a tenth of what polling would take.
TEST(HotPath, LongWaitSleeps) {
  RunGroup(3, [](ProcessGroup& group) {
    if (group.rank() == 0) std::this_thread::sleep_for(std::chrono::seconds(1));
    const double before = CpuSeconds();
    if (group.rank() == 0) ASSERT_OK(group.Send({}, 1).Wait());
    if (group.rank() == 1) ASSERT_OK(group.Receive({}, 0).Wait());
    ASSERT_OK(group.Run(Barrier()));
    EXPECT_LT(CpuSeconds() - before, 0.1);
  });
}

// Only a lower bound on the time, which a busy machine can't break.
TEST(HotPath, ThreadThatHasWokenASleeperPollsUntilThatCouldHaveArrived) {
  RunGroup(1, [](ProcessGroup& group) {
    EventCount event;
    const std::jthread sleeper([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) event.Wait(event.PrepareWait(), kWatchInterval);
    });
    const Clock::time_point start = Clock::now();
    while (EventCount::LastWakeByThisThread() < start) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      event.Notify();
    }
    shm::Backoff backoff(group.context().detector().segment(), /*yields=*/false);
    while (backoff.Pause(-1)) {
    }
    EXPECT_GE(Clock::now() - start, std::chrono::milliseconds(4));
  });
}

TEST(HotPath, WakingAThreadThatOwesNoAnswerDoesNotLengthenPolling) {
  EventCount event;
  const std::jthread sleeper([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) event.Wait(event.Peek(), kWatchInterval);
  });
  const Clock::time_point before = EventCount::LastWakeByThisThread();
  for (int round = 0; round < 20; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    event.WakeAll();
  }
  EXPECT_EQ(EventCount::LastWakeByThisThread(), before);
}

TEST(HotPath, SharedMemoryIsUnder4MiBARankWhateverTheSize) {
  RunGroup(2, [](ProcessGroup& group) {
    std::vector<float> values(size_t{8} << 20, 1);
    ASSERT_OK(group.Run(AllReduce(values)));
    size_t mapped = 0;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find("memfd:shoal") == std::string::npos) continue;
      mapped += std::stoull(line.substr(line.find('-') + 1), nullptr, 16) -
                std::stoull(line, nullptr, 16);
    }
    EXPECT_GT(mapped, 0);
    EXPECT_LT(mapped, size_t{2} * (4 << 20));
  });
}

}  // namespace
}  // namespace shoal::testing
