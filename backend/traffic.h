#ifndef SHOAL_BACKEND_TRAFFIC_H_
#define SHOAL_BACKEND_TRAFFIC_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "collectives/operation.h"
#include "collectives/route.h"

namespace shoal {

// What one rank has done of one operation by one route.
struct Traffic {
  Operation operation;
  Route route;
  uint64_t calls;
  uint64_t bytes;  // Of its inputs, or of its outputs in calls where it has no input.
};

// Thread-safe, but for collectives, which must be counted one at a time.
class TrafficCounter {
 public:
  void Count(Operation operation, Route route, uint64_t bytes) {
    Cell& cell = cells_[static_cast<size_t>(operation)][static_cast<size_t>(route)];
    const auto add = [operation](std::atomic<uint64_t>& sum, uint64_t amount) {
      // Locked additions would be a tenth of a tiny collective's time.
      if (operation == Operation::kSend || operation == Operation::kReceive) {
        sum.fetch_add(amount, std::memory_order_relaxed);
      } else {
        sum.store(sum.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
      }
    };
    add(cell.calls, 1);
    add(cell.bytes, bytes);
  }

  // The rows that have any calls.
  std::vector<Traffic> Read() const {
    std::vector<Traffic> rows;
    for (size_t operation = 0; operation < cells_.size(); ++operation) {
      for (size_t route = 0; route < kRouteNames.size(); ++route) {
        const Cell& cell = cells_[operation][route];
        if (cell.calls == 0) continue;
        rows.push_back(
            {static_cast<Operation>(operation), static_cast<Route>(route), cell.calls, cell.bytes});
      }
    }
    return rows;
  }

 private:
  struct Cell {
    std::atomic<uint64_t> calls{0};
    std::atomic<uint64_t> bytes{0};
  };

  std::array<std::array<Cell, kRouteNames.size()>, kOperationCount> cells_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_TRAFFIC_H_
