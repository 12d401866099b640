// What a group must do, wherever its ranks are. A route joins the suite by instantiating it with a
// Placing, tuned so that 3,000 elements take several steps and are past every threshold.

#ifndef SHOAL_TESTS_CC_CONFORMANCE_H_
#define SHOAL_TESTS_CC_CONFORMANCE_H_

#include "gtest/gtest.h"
#include "tests/cc/groups.h"

namespace shoal::testing {

class CommunicatorTest : public ::testing::TestWithParam<Placing> {};

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_CONFORMANCE_H_
