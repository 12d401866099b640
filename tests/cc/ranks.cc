#include "tests/cc/ranks.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <thread>
#include <vector>

#include "base/token.h"

// A forked child abandons its parent's objects on purpose: see base/fork.h.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __lsan_default_suppressions() {
  return "leak:shoal::PerProcess\n";
}

namespace shoal::testing {
namespace {

constexpr unsigned kHangSeconds = 240;

}  // namespace

void RunProcesses(int size, const std::function<void(int)>& body, const std::set<int>& killed) {
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < size; ++rank) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      alarm(kHangSeconds);
      SCOPED_TRACE("rank " + std::to_string(rank) + " of " + std::to_string(size));
      body(rank);
      std::fflush(nullptr);
      _exit(::testing::Test::HasFailure() ? 1 : 0);
    }
    children.push_back(child);
  }
  for (int rank = 0; rank < size; ++rank) {
    int status = 0;
    ASSERT_EQ(waitpid(children[rank], &status, 0), children[rank]);
    EXPECT_EQ(status, killed.contains(rank) ? SIGKILL : 0) << "wait status of rank " << rank;
  }
}

void RunThreads(int size, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(body, rank);
}

std::string FreshPath() { return ::testing::TempDir() + "/" + Token::Random().ToHex(); }

}  // namespace shoal::testing
