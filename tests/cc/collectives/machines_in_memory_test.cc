// Several machines as threads of one process, so that ThreadSanitizer sees them all.

#include <chrono>
#include <vector>

#include "tests/cc/conformance.h"
#include "tests/cc/groups.h"
#include "tests/cc/memory_network.h"

namespace shoal::testing {
namespace {

Placing InMemory(const std::string& name, const std::vector<std::vector<int>>& machines) {
  return {name,
          {.machines = machines,
           .hierarchical_tuning = hierarchical::Tuning{.block_bytes = 4096, .eager_bytes = 256}},
          ConnectInMemory,
          /*threads=*/true};
}

INSTANTIATE_TEST_SUITE_P(InMemory, CommunicatorTest,
                         ::testing::Values(InMemory("TwoAndTwoAlone", {{0, 1}, {2}, {3}})),
                         NameOfPlacing);

TEST(InMemory, CutEndsALargeMessageInATimeoutAndFreesItsBuffers) {
  RunPlacing(InMemory("", {{0}, {1}}), [](ProcessGroup& group) {
    if (group.rank() == 0) CutOff(1);
    std::vector<int> message(100'000, group.rank());
    group.SetTimeout(group.rank() == 0 ? std::chrono::milliseconds(50) : kTestTimeout);
    const Work work = group.rank() == 0 ? group.Send(message, 1) : group.Receive(message, 0);
    EXPECT_THAT(work.Wait(), IsFailure(Failure::Kind::kTimeout, {1}));
    EXPECT_THAT(message, ::testing::Each(group.rank()));
  });
}

}  // namespace
}  // namespace shoal::testing
