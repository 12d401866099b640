#include "tests/cc/cases.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "allocator/allocator.h"

namespace shoal::testing {
namespace {

constexpr float kGuard = -7e7F;
constexpr float kUnwritten = -9e9F;

bool SplitsInput(Operation operation) {
  return operation == Operation::kReduceScatter || operation == Operation::kScatter ||
         operation == Operation::kAllToAll;
}

bool SplitsOutput(Operation operation) {
  return operation == Operation::kAllGather || operation == Operation::kGather ||
         operation == Operation::kAllToAll;
}

}  // namespace

std::string CaseSpec::ToString() const {
  return absl::StrCat(NameOf(operation), " of ", count, ", root ", root, uneven ? ", uneven" : "",
                      shared ? ", shared" : "", ", seed ", seed);
}

size_t Case::Count(int sender, int receiver) const {
  const Operation operation = spec_.operation;
  if (!spec_.uneven || !(SplitsInput(operation) || SplitsOutput(operation))) return spec_.count;
  const size_t pair =
      (SplitsOutput(operation) ? 5 * sender : 0) + (SplitsInput(operation) ? receiver : 0);
  return spec_.count * ((pair + spec_.seed) % 4) / 3;  // Zero too.
}

// Of many magnitudes, so that a sum in another order has other bits.
std::vector<float> Case::Values(int sender, int receiver) const {
  std::vector<float> values(Count(sender, receiver));
  uint32_t state =
      spec_.seed * 977 + sender * 7919 + (SplitsInput(spec_.operation) ? receiver * 104729 : 0);
  for (float& value : values) {
    state = state * 1664525 + 1013904223;
    value =
        static_cast<float>(static_cast<int32_t>(state)) / static_cast<float>(3U << (state >> 28));
  }
  return values;
}

std::vector<float> Case::Sum(int receiver) const {
  std::vector<float> sum = Values(0, receiver);
  for (int sender = 1; sender < size_; ++sender) {
    std::ranges::transform(sum, Values(sender, receiver), sum.begin(), std::plus());
  }
  return sum;
}

Case::Case(const CaseSpec& spec, int rank, int size) : spec_(spec), size_(size) {
  using enum Operation;
  const Operation operation = spec.operation;
  const bool root = rank == spec.root;
  struct Range {
    size_t offset;
    size_t count;
  };
  std::vector<Range> inputs;
  std::vector<Range> outputs;
  const auto add = [&](const std::vector<float>& before, const std::vector<float>& after) {
    const Range range = {before_.size(), before.size()};
    before_.insert(before_.end(), before.begin(), before.end());
    after_.insert(after_.end(), after.begin(), after.end());
    return range;
  };
  const auto add_output = [&](const std::vector<float>& after) {
    outputs.push_back(add(std::vector(after.size(), kUnwritten), after));
  };

  add({kGuard}, {kGuard});  // Which also leaves the buffers unaligned.
  const std::vector<float> own = Values(rank, rank);
  if (operation == kAllReduce || operation == kReduce || operation == kBroadcast) {
    std::vector<float> after = own;
    if (operation == kBroadcast) after = Values(spec.root, rank);
    if (operation == kAllReduce || (operation == kReduce && root)) after = Sum(rank);
    inputs = outputs = {add(own, after)};
  } else if (operation != kBarrier) {
    for (int receiver = 0; receiver < (SplitsInput(operation) ? size : 1); ++receiver) {
      inputs.push_back(add(Values(rank, receiver), Values(rank, receiver)));
    }
    add({kGuard}, {kGuard});
    if (operation == kReduceScatter) add_output(Sum(rank));
    if (operation == kScatter) add_output(Values(spec.root, rank));
    if (SplitsOutput(operation) && (operation != kGather || root)) {
      for (int sender = 0; sender < size; ++sender) add_output(Values(sender, rank));
    }
  }
  add({kGuard}, {kGuard});

  if (spec.shared) {
    const BlockRef block = Allocate(before_.size() * sizeof(float)).value();
    owner_ = std::make_shared<BlockRef>(block);
    memory_ = reinterpret_cast<float*>(block->data);
  } else {
    const auto vector = std::make_shared<std::vector<float>>(before_.size());
    owner_ = vector;
    memory_ = vector->data();
  }
  std::ranges::copy(before_, memory_);

  const auto parts = [&](const std::vector<Range>& ranges, bool split, std::vector<Buffer>& list) {
    for (const Range& range : ranges) list.emplace_back(memory_ + range.offset, range.count);
    if (list.empty() || (split && spec.uneven)) return Parts(list);
    return Parts(Buffer(memory_ + ranges[0].offset, ranges[0].count * ranges.size()));
  };
  collective_ = {.operation = operation,
                 .input = parts(inputs, SplitsInput(operation), inputs_),
                 .output = parts(outputs, SplitsOutput(operation), outputs_),
                 .root = spec.root};
}

::testing::AssertionResult Case::Holds(const std::vector<float>& expected) const {
  if (std::memcmp(memory_, expected.data(), expected.size() * sizeof(float)) == 0) {
    return ::testing::AssertionSuccess();
  }
  const size_t at = std::mismatch(expected.begin(), expected.end(), memory_).second - memory_;
  return ::testing::AssertionFailure()
         << spec_.ToString() << ": element " << at << " of " << expected.size() << " is "
         << memory_[at] << ", not " << expected[at];
}

}  // namespace shoal::testing
