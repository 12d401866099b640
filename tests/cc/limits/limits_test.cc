// Resource limits, and machines and stores that misbehave.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "allocator/allocator.h"
#include "base/cpus.h"
#include "base/interrupt.h"
#include "ipc/shared_memory.h"
#include "rendezvous/file_store.h"
#include "rendezvous/rendezvous.h"
#include "rendezvous/threaded_store.h"
#include "tests/cc/groups.h"

namespace {

// If not zero, a signal comes whenever fallocate has got this many bytes.
off_t bytes_between_signals = 0;
int fallocate_calls = 0;

bool on_a_machine_of_its_own = false;

}  // namespace

// These two stand in for the C library's.
extern "C" int fallocate(int fd, int mode, off_t offset, off_t len) {
  if (bytes_between_signals != 0 && ++fallocate_calls > 10'000) std::abort();
  if (bytes_between_signals != 0 && len > bytes_between_signals) {
    errno = EINTR;
    return -1;
  }
  return static_cast<int>(syscall(SYS_fallocate, fd, mode, offset, len));
}

extern "C" int connect(int fd, const sockaddr* addr, socklen_t len) {
  if (on_a_machine_of_its_own) {
    errno = ECONNREFUSED;
    return -1;
  }
  return static_cast<int>(syscall(SYS_connect, fd, addr, len));
}

namespace shoal::testing {
namespace {

using namespace std::chrono_literals;

TEST(TimeoutTest, OneThatOverflowsIsForEver) {
  const std::chrono::milliseconds timedelta_max_from_torch(-5'833'720'368'547'758);
  for (const auto huge : {timedelta_max_from_torch, std::chrono::milliseconds::max()}) {
    EXPECT_EQ(ToDuration(huge), kForever);
  }
  for (const auto usual : {-1ms, 0ms, 5ms}) EXPECT_EQ(ToDuration(usual), usual);
}

TEST(ReserveTest, EndsThoughSignalsInterruptEveryLargeCall) {
  RunProcesses(1, [](int) {
    constexpr size_t kBytes = 16 << 20;
    const auto memory = ipc::SharedMemory::Create("test", 3 * kBytes).value();
    bytes_between_signals = 100'000;
    ASSERT_OK(memory->Reserve(kBytes, kBytes));
    struct stat info = {};
    ASSERT_EQ(fstat(memory->fd(), &info), 0);
    EXPECT_GE(info.st_blocks * 512, kBytes);
    EXPECT_LT(info.st_blocks * 512, 2 * kBytes);
  });
}

TEST(FileSizeLimitTest, IsAnErrorAndNoSignal) {
  const std::string path = FreshPath();
  RunProcesses(2, [&](int rank) {
    // The test's output may be a file too.
    rlimit usual = {};
    getrlimit(RLIMIT_FSIZE, &usual);
    const auto under_limit = [&](rlim_t bytes, const std::function<absl::Status()>& call) {
      const rlimit low = {bytes, usual.rlim_max};
      setrlimit(RLIMIT_FSIZE, &low);
      absl::Status status = call();
      setrlimit(RLIMIT_FSIZE, &usual);
      return status;
    };
    const auto store = FileStore::Open(path, 2).value();
    const auto too_large = FailsWith("ulimit -f");
    EXPECT_THAT(under_limit(0, [] { return FileStore::Open(FreshPath(), 1).status(); }), too_large);
    EXPECT_THAT(under_limit(65536, [] { return Allocate(1 << 20).status(); }), too_large);
    EXPECT_THAT(under_limit(65536, [&] { return store->Set("key", std::string(65536, 'x')); }),
                too_large);
    EXPECT_THAT(under_limit(65536, [&] { return ProcessGroup::Create(*store, rank, 2).status(); }),
                too_large);
    EXPECT_EQ(store->Find("key").value(), std::nullopt);
  });
}

TEST(CpusTest, QuotaIsTheTightestOfTheCgroupAndItsParents) {
  const std::string root = FreshPath();
  const auto write = [&](const std::string& name, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(root + name).parent_path());
    std::ofstream(root + name) << text;
  };
  EXPECT_EQ(CgroupQuota(root), UINT32_MAX);
  write("/proc/self/cgroup", "0::/job/task\n");
  write("/sys/fs/cgroup/job/task/cpu.max", "max 100000\n");
  write("/sys/fs/cgroup/other/cpu.max", "100000 100000\n");
  EXPECT_EQ(CgroupQuota(root), UINT32_MAX);
  write("/sys/fs/cgroup/job/cpu.max", "450000 100000\n");
  EXPECT_EQ(CgroupQuota(root), 4);
  write("/sys/fs/cgroup/job/task/cpu.max", "50000 100000\n");
  EXPECT_EQ(CgroupQuota(root), 1);

  write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/old\n");
  write("/sys/fs/cgroup/cpu/old/cpu.cfs_period_us", "100000\n");
  write("/sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(CgroupQuota(root), UINT32_MAX);
  write("/sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(CgroupQuota(root), 3);
}

TEST(CpusTest, RanksPoolTheirCoresAndShareTheTightestQuota) {
  CpuAllowance cpus = {.affinity = {0b011}};
  cpus.Merge({.affinity = {0b110, 1}});
  EXPECT_EQ(cpus.cores(), 4);
  cpus.Merge({.quota = 2});
  EXPECT_EQ(cpus.cores(), 2);
}

// Clones have one boot id, and the same number for their network namespaces.
TEST(JoinTest, LiveRankOnACloneOfTheMachineIsNotTakenForDead) {
  const std::string path = FreshPath();
  RunProcesses(3, [&](int rank) {
    on_a_machine_of_its_own = true;
    const auto store = FileStore::Open(path, 3).value();
    if (rank == 2) std::this_thread::sleep_for(300ms);  // The others look for deaths meanwhile.
    EXPECT_OK(Rendezvous::Join(*store, rank, RankNames(3), "", kTestTimeout));
  });
}

// Counts the reads of values that hold more than a few entries.
class MeteredStore final : public Store {
 public:
  explicit MeteredStore(Store& store) : store_(store) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    return store_.Set(key, value);
  }
  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override {
    auto value = store_.Find(key);
    large_reads += value.ok() && value->value_or("").size() > 1000;
    return value;
  }

  int large_reads = 0;

 private:
  Store& store_;
};

TEST(JoinTest, RankReadsEveryonesEntriesOnlyOnceARound) {
  constexpr int kSize = 40;
  const auto file = FileStore::Open(FreshPath(), 1).value();
  RunThreads(kSize, [&](int rank) {
    std::this_thread::sleep_for(rank * 5ms);
    MeteredStore store(*file);
    const auto joined = Rendezvous::Join(store, rank, RankNames(kSize), "", kTestTimeout);
    ASSERT_OK(joined);
    std::this_thread::sleep_for(rank * 2ms);
    EXPECT_EQ((*joined)->AllGather(std::to_string(rank)).value()[7], "7");
    EXPECT_EQ(store.large_reads, rank == 0 ? 0 : 2);
  });
}

TEST(JoinTest, EveryRankThatTimesOutNamesTheLateOne) {
  const auto store = FileStore::Open(FreshPath(), 1).value();
  RunThreads(3, [&](int rank) {
    const auto joined = Rendezvous::Join(*store, rank, RankNames(3), "", rank == 1 ? 2s : 120s);
    ASSERT_OK(joined);
    if (rank == 2) return;
    EXPECT_THAT((*joined)->AllGather("").status(), FailsWith("waiting for rank 2 to join"));
  });
}

TEST(JoinTest, TimeoutHoldsWhileAStoppedWriterHasTheFileStore) {
  const std::string path = FreshPath();
  const auto store = FileStore::Open(path, 2, kForever).value();
  const UniqueFd writer(open(path.c_str(), O_RDWR));
  struct flock turn = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 1};
  ASSERT_EQ(fcntl(writer.get(), F_OFD_SETLK, &turn), 0);
  EXPECT_THAT(ProcessGroup::Create(*store, 0, 2, {.timeout = 1ms}).status(), FailsWith("stopped"));
}

// Answers once `thaw` is ready, with the last value set.
class FrozenStore final : public Store {
 public:
  explicit FrozenStore(std::shared_future<void> thaw) : thaw_(std::move(thaw)) {}

  absl::Status Set(const std::string& /*key*/, const std::string& value) override {
    thaw_.wait();
    value_ = value;
    return absl::OkStatus();
  }
  absl::StatusOr<std::optional<std::string>> Find(const std::string& /*key*/) override {
    thaw_.wait();
    return value_;
  }

 private:
  std::shared_future<void> thaw_;
  std::string value_ = "first";
};

TEST(ThreadedStoreTest, CallsEndAtTheirTimeoutOrAnInterrupt) {
  std::promise<void> thaw;
  ThreadedStore store(std::make_unique<FrozenStore>(thaw.get_future()), 1ms);
  EXPECT_THAT(store.Find("key").status(), FailsWith("timed out", "stopped"));
  SetInterruptCheck([] { return true; });
  EXPECT_TRUE(absl::IsCancelled(store.FindWithin("key", kForever).status()));
  SetInterruptCheck(nullptr);
  thaw.set_value();
  EXPECT_EQ(store.FindWithin("key", kForever).value(), "first");
  std::this_thread::sleep_for(1200ms);  // Its thread ends, and the next call starts another.
  EXPECT_OK(store.SetWithin("key", "second", kForever));
  EXPECT_EQ(store.FindWithin("key", kForever).value(), "second");
}

}  // namespace
}  // namespace shoal::testing
