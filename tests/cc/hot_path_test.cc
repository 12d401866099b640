// What a blocking call, and a long wait, may cost.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cstdlib>
#include <fstream>
#include <thread>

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

// A rank alone is one whose peers always keep up. The filter kills it at any system call but exit.
TEST(HotPath, BlockingCallMakesNoSystemCall) {
  RunProcesses(1, [](int) {
    const auto group = JoinGroup(FreshPath(), 0, 1);
    ASSERT_NE(group, nullptr);
    const Case c({Operation::kAllReduce, 400'000}, 0, 1);
    ASSERT_OK(group->Run(c.collective()));
    std::array<sock_filter, 4> only_exit = {{
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    }};
    const sock_fprog program = {only_exit.size(), only_exit.data()};
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
    bool ok = true;
    for (int i = 0; i < 100; ++i) ok &= group->Run(c.collective()).ok();
    syscall(SYS_exit_group, ok ? 0 : 1);  // AddressSanitizer adds a system call to _exit.
  });
}

double CpuSeconds() {
  timespec time = {};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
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
