// What every Communicator must do. A route joins the suite with
//
//   INSTANTIATE_TEST_SUITE_P(Name, CommunicatorTest, ::testing::Values(Placing{...}),
//   NameOfPlacing);

#ifndef SHOAL_TESTS_CC_CONFORMANCE_H_
#define SHOAL_TESTS_CC_CONFORMANCE_H_

#include <functional>
#include <memory>
#include <ostream>
#include <string>

#include "absl/status/statusor.h"
#include "collectives/communicator.h"
#include "gtest/gtest.h"
#include "rendezvous/rendezvous.h"
#include "rendezvous/store.h"

namespace shoal::testing {

// A communicator, and how many ranks it has. It should be tuned so that 3,000 elements take
// several steps, and are past every threshold.
struct Placing {
  std::string name;
  int size;
  std::function<absl::StatusOr<std::unique_ptr<Communicator>>(Store&, Rendezvous&)> create;

  friend std::ostream& operator<<(std::ostream& out, const Placing& placing) {
    return out << placing.name;
  }
};

inline std::string NameOfPlacing(const ::testing::TestParamInfo<Placing>& info) {
  return info.param.name;
}

class CommunicatorTest : public ::testing::TestWithParam<Placing> {};

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_CONFORMANCE_H_
