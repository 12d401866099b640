#include "tests/cc/groups.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <ctime>
#include <numeric>
#include <thread>

#include "rendezvous/file_store.h"

namespace shoal::testing {

void RunRanks(int size, const std::function<void(int)>& body) {
#ifdef __SANITIZE_THREAD__
  RunThreads(size, body);
#else
  RunProcesses(size, body);
#endif
}

Placing Placing::OneMachine(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return {std::to_string(size) + "Ranks", {{ranks}}};
}

int Placing::size() const {
  size_t size = 0;
  for (const std::vector<int>& ranks : overrides.machines) size += ranks.size();
  return static_cast<int>(size);
}

namespace {

// Before any thread runs: no test listens beyond loopback.
[[maybe_unused]] const int kLoopbackOnly = setenv("GLOO_SOCKET_IFNAME", "lo", 1);

std::unique_ptr<ProcessGroup> JoinWith(const std::string& path, int rank, int size,
                                       const Placing& placing) {
  const auto store = FileStore::Open(path, size);
  EXPECT_OK(store);
  if (!store.ok()) return nullptr;
  auto group = ProcessGroup::CreateWith(**store, rank, size,
                                        {.timeout = kTestTimeout, .network = placing.network},
                                        placing.overrides);
  EXPECT_OK(group);
  return std::move(group).value_or(nullptr);
}

void RunWith(int size, const Placing& placing, const std::function<void(ProcessGroup&)>& body,
             const std::set<int>& killed) {
  // No body starts until all have joined, as a failure that it causes could end a slow rank's join.
  void* const page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(page, MAP_FAILED);
  std::atomic<int>& joined = *new (page) std::atomic<int>(0);
  const auto run = [&, path = FreshPath()](int rank) {
    const auto group = JoinWith(path, rank, size, placing);
    ++joined;
    if (!group) return;
    const Deadline deadline = Deadline::After(kTestTimeout);
    while (joined < size && !deadline.Expired()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    body(*group);
  };
  if (placing.threads) {
    RunThreads(size, run);
  } else {
    killed.empty() ? RunRanks(size, run) : RunProcesses(size, run, killed);
  }
  munmap(page, 1);
}

}  // namespace

std::unique_ptr<ProcessGroup> JoinGroup(const std::string& path, int rank, int size) {
  return JoinWith(path, rank, size, {});
}

std::unique_ptr<ProcessGroup> JoinGroup(const std::string& path, int rank, const Placing& placing) {
  return JoinWith(path, rank, placing.size(), placing);
}

void RunGroup(int size, const std::function<void(ProcessGroup&)>& body,
              const std::set<int>& killed) {
  RunWith(size, {}, body, killed);
}

void RunPlacing(const Placing& placing, const std::function<void(ProcessGroup&)>& body,
                const std::set<int>& killed) {
  RunWith(placing.size(), placing, body, killed);
}

double CpuSeconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

::testing::Matcher<absl::Status> IsFailure(Failure::Kind kind, const std::vector<int>& ranks) {
  const auto summary = [](const absl::Status& status) {
    const std::optional<Failure> failure = Failure::Of(status);
    return failure ? std::pair(std::string(NameOf(failure->kind)), failure->ranks)
                   : std::pair(std::string("none"), std::vector<int>());
  };
  return ::testing::ResultOf(summary, std::pair(std::string(NameOf(kind)), ranks));
}

}  // namespace shoal::testing
