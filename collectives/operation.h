#ifndef SHOAL_COLLECTIVES_OPERATION_H_
#define SHOAL_COLLECTIVES_OPERATION_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace shoal {

enum class Operation : uint8_t {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kGather,
  kScatter,
  kAllToAll,
  kBarrier,
  kSend,
  kReceive,
};

inline constexpr int kOperationCount = static_cast<int>(Operation::kReceive) + 1;

// Which ranks have an input, or an output.
enum class Holders : uint8_t { kNobody, kRoot, kAll };

// All that the shared steps of a collective know about an operation. Data flows from every rank
// that has an input to every rank that has an output.
struct OperationTraits {
  const char* name;
  Holders givers;
  bool input_per_rank;  // Each taker is given its own part of the input, not all of it.
  Holders takers;
  bool output_per_rank;  // Each giver's data has its own part of the output.
  bool reduces;

  constexpr bool rooted() const { return givers == Holders::kRoot || takers == Holders::kRoot; }

  // Whether every rank passes the same number of elements.
  constexpr bool uniform() const { return !input_per_rank && !output_per_rank; }
};

inline constexpr std::array<OperationTraits, kOperationCount> kOperationTraits = {{
    {"all_reduce", Holders::kAll, false, Holders::kAll, false, true},
    {"reduce", Holders::kAll, false, Holders::kRoot, false, true},
    {"reduce_scatter", Holders::kAll, true, Holders::kAll, false, true},
    {"broadcast", Holders::kRoot, false, Holders::kAll, false, false},
    {"all_gather", Holders::kAll, false, Holders::kAll, true, false},
    {"gather", Holders::kAll, false, Holders::kRoot, true, false},
    {"scatter", Holders::kRoot, true, Holders::kAll, false, false},
    {"all_to_all", Holders::kAll, true, Holders::kAll, true, false},
    {"barrier"},
    {"send"},
    {"recv"},
}};

constexpr const OperationTraits& TraitsOf(Operation operation) {
  return kOperationTraits[static_cast<size_t>(operation)];
}

constexpr const char* NameOf(Operation operation) { return TraitsOf(operation).name; }

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_OPERATION_H_
