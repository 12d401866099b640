#include "tests/cc/groups.h"

#include "rendezvous/file_store.h"

namespace shoal::testing {

void RunRanks(int size, const std::function<void(int)>& body) {
#ifdef __SANITIZE_THREAD__
  RunThreads(size, body);
#else
  RunProcesses(size, body);
#endif
}

std::unique_ptr<ProcessGroup> JoinGroup(const std::string& path, int rank, int size) {
  const auto store = FileStore::Open(path, size);
  EXPECT_OK(store);
  if (!store.ok()) return nullptr;
  auto group = ProcessGroup::Create(**store, rank, size, {.timeout = kTestTimeout});
  EXPECT_OK(group);
  return std::move(group).value_or(nullptr);
}

void RunGroup(int size, const std::function<void(ProcessGroup&)>& body,
              const std::set<int>& killed) {
  const auto run = [&, path = FreshPath()](int rank) {
    if (const auto group = JoinGroup(path, rank, size)) body(*group);
  };
  killed.empty() ? RunRanks(size, run) : RunProcesses(size, run, killed);
}

}  // namespace shoal::testing
