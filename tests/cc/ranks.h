// Runs a test's body in several real processes.

#ifndef SHOAL_TESTS_CC_RANKS_H_
#define SHOAL_TESTS_CC_RANKS_H_

#include <functional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gtest/gtest.h"

#define ASSERT_OK(expression) ASSERT_EQ(::shoal::testing::StatusOf(expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ(::shoal::testing::StatusOf(expression), absl::OkStatus())

namespace shoal::testing {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Forks `size` processes, runs `body(rank)` in each, and waits for them. A failed expectation, a
// crash or a hang in any fails the test. The ranks in `killed` must die by SIGKILL instead.
void RunProcesses(int size, const std::function<void(int)>& body, const std::set<int>& killed = {});

// The same with threads, which ThreadSanitizer can follow.
void RunThreads(int size, const std::function<void(int)>& body);

// A path in the test's temporary folder that nothing uses yet.
std::string FreshPath();

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_RANKS_H_
