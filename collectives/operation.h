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

// A send or a receive. Every other operation is a collective.
constexpr bool IsMessage(Operation operation) {
  return operation == Operation::kSend || operation == Operation::kReceive;
}

// Which ranks have an input, or an output.
enum class Holders : uint8_t { kNobody, kRoot, kAll };

// All that the shared steps of a collective know about an operation. Data flows from every rank
// that has an input to every rank that has an output.
struct OperationTraits {
  const char* name;
  Holders givers;        // The senders.
  bool input_per_rank;   // Each receiver is given its own part of the input, not all of it.
  Holders takers;        // The receivers.
  bool output_per_rank;  // Each sender's data has its own part of the output.
  bool reduces;
  bool same_output;  // All ranks that have an output get the same values.

  constexpr bool rooted() const { return givers == Holders::kRoot || takers == Holders::kRoot; }

  // Whether every rank passes the same number of elements.
  constexpr bool uniform() const { return !input_per_rank && !output_per_rank; }

  // Whether every rank gets the one reduction, or the one concatenation, of all inputs.
  constexpr bool reduces_to_all() const { return reduces && same_output && !rooted(); }
  constexpr bool gathers_to_all() const { return output_per_rank && same_output && !rooted(); }
};

// A switch, so that the compiler asks for a new operation's row.
constexpr OperationTraits MakeTraits(Operation operation) {
  using enum Holders;
  // clang-format off
  switch (operation) {
    case Operation::kAllReduce:     return {"all_reduce",     kAll,  false, kAll,  false, true,  true};
    case Operation::kReduce:        return {"reduce",         kAll,  false, kRoot, false, true,  true};
    case Operation::kReduceScatter: return {"reduce_scatter", kAll,  true,  kAll,  false, true,  false};
    case Operation::kBroadcast:     return {"broadcast",      kRoot, false, kAll,  false, false, true};
    case Operation::kAllGather:     return {"all_gather",     kAll,  false, kAll,  true,  false, true};
    case Operation::kGather:        return {"gather",         kAll,  false, kRoot, true,  false, true};
    case Operation::kScatter:       return {"scatter",        kRoot, true,  kAll,  false, false, false};
    case Operation::kAllToAll:      return {"all_to_all",     kAll,  true,  kAll,  true,  false, false};
    case Operation::kBarrier:       return {"barrier"};
    case Operation::kSend:          return {"send"};
    case Operation::kReceive:       return {"recv"};
  }
  // clang-format on
  return {};
}

inline constexpr auto kOperationTraits = [] {
  std::array<OperationTraits, kOperationCount> table = {};
  for (int i = 0; i < kOperationCount; ++i) table[i] = MakeTraits(static_cast<Operation>(i));
  return table;
}();

constexpr const OperationTraits& TraitsOf(Operation operation) {
  return kOperationTraits[static_cast<size_t>(operation)];
}

constexpr const char* NameOf(Operation operation) { return TraitsOf(operation).name; }

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_OPERATION_H_
