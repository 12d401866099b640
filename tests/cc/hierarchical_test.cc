#include <cstdlib>
#include <vector>

#include "collectives/gloo/gloo_network.h"
#include "collectives/hierarchical/hierarchical_communicator.h"
#include "tests/cc/conformance.h"

namespace shoal::testing {
namespace {

using Machines = std::vector<std::vector<int>>;

Placing Across(const std::string& name, const Machines& machines, bool rank_order = false) {
  setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  int size = 0;
  for (const auto& ranks : machines) size += ranks.size();
  return {name, size, [=](Store& store, Rendezvous& rendezvous) {
            return CreateHierarchicalCommunicator(
                store, rendezvous, machines, ConnectGloo,
                hierarchical::Tuning{
                    .block_bytes = 4096, .eager_bytes = 256, .rank_order = rank_order});
          }};
}

// The suite expects the bits of a sum in rank order. Partial sums give those where only the first
// machine has several ranks.
INSTANTIATE_TEST_SUITE_P(Hierarchical, CommunicatorTest,
                         ::testing::Values(Across("OneRank", {{0}}),
                                           Across("AllAlone", {{0}, {1}, {2}}),
                                           Across("ThreeAndTwoAlone", {{0, 1, 2}, {3}, {4}}),
                                           Across("Interleaved", {{0, 2, 3}, {1, 4}}, true)),
                         NameOfPlacing);

}  // namespace
}  // namespace shoal::testing
