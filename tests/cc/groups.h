// Runs a test's body on every rank of a group.

#ifndef SHOAL_TESTS_CC_GROUPS_H_
#define SHOAL_TESTS_CC_GROUPS_H_

#include <chrono>
#include <functional>
#include <ostream>
#include <set>
#include <string>
#include <vector>

#include "backend/join_overrides.h"
#include "backend/process_group.h"
#include "base/failure.h"
#include "gmock/gmock.h"
#include "tests/cc/ranks.h"

namespace shoal::testing {

// Long enough that only a hang reaches it.
inline constexpr Duration kTestTimeout = std::chrono::seconds(120);

// Which ranks of a group share a machine, and how they reach the others.
struct Placing {
  static Placing OneMachine(int size);
  int size() const;

  std::string name;
  JoinOverrides overrides;
  NetworkFactory network = nullptr;
  bool threads = false;  // Whether its ranks must be threads of one process.

  friend std::ostream& operator<<(std::ostream& out, const Placing& placing) {
    return out << placing.name;
  }
};

inline std::string NameOfPlacing(const ::testing::TestParamInfo<Placing>& info) {
  return info.param.name;
}

// RunProcesses; but RunThreads under ThreadSanitizer, which sees races only within a process.
void RunRanks(int size, const std::function<void(int)>& body);

// Each rank has joined a group through a fresh FileStore. With `killed`, ranks are processes.
void RunGroup(int size, const std::function<void(ProcessGroup&)>& body,
              const std::set<int>& killed = {});
void RunPlacing(const Placing& placing, const std::function<void(ProcessGroup&)>& body,
                const std::set<int>& killed = {});

// Null, and a failure of the test, if it can't be joined.
std::unique_ptr<ProcessGroup> JoinGroup(const std::string& path, int rank, int size);
std::unique_ptr<ProcessGroup> JoinGroup(const std::string& path, int rank, const Placing& placing);

// That this process has used.
double CpuSeconds();

// Matches a failed status whose message contains all of `parts`.
template <typename... Parts>
auto FailsWith(const Parts&... parts) {
  return ::testing::ResultOf(
      [](const absl::Status& status) { return std::string(status.message()); },
      ::testing::AllOf(::testing::Ne(""), ::testing::HasSubstr(parts)...));
}

// Matches a status that carries such a Failure.
::testing::Matcher<absl::Status> IsFailure(Failure::Kind kind, const std::vector<int>& ranks);

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_GROUPS_H_
