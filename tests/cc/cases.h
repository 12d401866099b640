// One collective's buffers on one rank, and what they must hold afterwards. The expected values
// come from the definitions of the operations, and share no code with the library.

#ifndef SHOAL_TESTS_CC_CASES_H_
#define SHOAL_TESTS_CC_CASES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "collectives/collective.h"
#include "gtest/gtest.h"

namespace shoal::testing {

inline constexpr std::array kCollectives = {
    Operation::kAllReduce, Operation::kReduce,    Operation::kReduceScatter,
    Operation::kBroadcast, Operation::kAllGather, Operation::kGather,
    Operation::kScatter,   Operation::kAllToAll,  Operation::kBarrier};

// All ranks must pass the same, but for `shared`.
struct CaseSpec {
  Operation operation = Operation::kAllReduce;
  size_t count = 0;  // Of float32 elements in a part.
  int root = 0;
  bool uneven = false;  // Parts differ in size, where the operation allows it, and come in lists.
  bool shared = false;  // This rank's buffers come from Shoal's allocator.
  uint32_t seed = 0;

  std::string ToString() const;
};

class Case {
 public:
  Case(const CaseSpec& spec, int rank, int size);
  Case(const Case&) = delete;
  Case& operator=(const Case&) = delete;

  const Collective& collective() const { return collective_; }

  // All of its buffers lie in this.
  absl::Span<float> memory() const { return {memory_, before_.size()}; }

  // The outputs have exactly the right bits, and all else is as it was, guard elements included.
  ::testing::AssertionResult Right() const { return Holds(after_); }
  ::testing::AssertionResult Unchanged() const { return Holds(before_); }

 private:
  // Of what `sender` has for `receiver`.
  size_t Count(int sender, int receiver) const;
  std::vector<float> Values(int sender, int receiver) const;
  std::vector<float> Sum(int receiver) const;

  ::testing::AssertionResult Holds(const std::vector<float>& expected) const;

  CaseSpec spec_;
  int size_;
  std::vector<float> before_;
  std::vector<float> after_;
  std::shared_ptr<void> owner_;
  float* memory_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> outputs_;
  Collective collective_;
};

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_CASES_H_
