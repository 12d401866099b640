// Runs a test's body on every rank of a group.

#ifndef SHOAL_TESTS_CC_GROUPS_H_
#define SHOAL_TESTS_CC_GROUPS_H_

#include <chrono>
#include <functional>
#include <set>
#include <string>

#include "backend/process_group.h"
#include "gmock/gmock.h"
#include "tests/cc/ranks.h"

namespace shoal::testing {

// Long enough that only a hang reaches it.
inline constexpr Duration kTestTimeout = std::chrono::seconds(120);

// RunProcesses; but RunThreads under ThreadSanitizer, which sees races only within a process.
void RunRanks(int size, const std::function<void(int)>& body);

// Each rank has joined a group through a fresh FileStore. With `killed`, ranks are processes.
void RunGroup(int size, const std::function<void(ProcessGroup&)>& body,
              const std::set<int>& killed = {});

// Null, and a failure of the test, if it can't be joined.
std::unique_ptr<ProcessGroup> JoinGroup(const std::string& path, int rank, int size);

// Matches a failed status whose message contains all of `parts`.
template <typename... Parts>
auto FailsWith(const Parts&... parts) {
  return ::testing::ResultOf(
      [](const absl::Status& status) { return std::string(status.message()); },
      ::testing::AllOf(::testing::Ne(""), ::testing::HasSubstr(parts)...));
}

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_GROUPS_H_
