#ifndef SHOAL_COLLECTIVES_TOPOLOGY_H_
#define SHOAL_COLLECTIVES_TOPOLOGY_H_

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/types/span.h"

namespace shoal {

// Which ranks share a machine, as one of them sees it. A machine's first rank is its leader.
// Immutable.
class Topology {
 public:
  // Each machine's ranks, ascending. Together they are 0 to size - 1.
  Topology(std::vector<std::vector<int>> machines, int rank)
      : machines_(std::move(machines)), rank_(rank) {
    for (const std::vector<int>& ranks : machines_) {
      locations_.resize(locations_.size() + ranks.size());
      most_ranks_ = std::max(most_ranks_, static_cast<int>(ranks.size()));
    }
    for (int machine = 0; machine < this->machines(); ++machine) {
      int index = 0;
      for (const int member : ranks(machine)) locations_[member] = {machine, index++};
      if (std::ranges::count(ranks(machine), rank) == 0) others_.push_back(machine);
    }
    std::ranges::rotate(others_, others_.begin() + home());
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(locations_.size()); }
  int machines() const { return static_cast<int>(machines_.size()); }
  absl::Span<const int> ranks(int machine) const { return machines_[machine]; }
  int most_ranks() const { return most_ranks_; }  // On one machine.

  int MachineOf(int rank) const { return locations_[rank].machine; }
  int IndexOf(int rank) const { return locations_[rank].index; }  // Among its machine's ranks.

  // This rank's machine.
  int home() const { return MachineOf(rank_); }
  absl::Span<const int> neighbours() const { return ranks(home()); }  // This rank included.
  bool IsNeighbour(int rank) const { return MachineOf(rank) == home(); }
  bool leads() const { return IndexOf(rank_) == 0; }

  // The other machines, from the next one on, so that leaders don't all turn to one at once.
  absl::Span<const int> others() const { return others_; }

 private:
  struct Location {
    int machine;
    int index;
  };

  std::vector<std::vector<int>> machines_;
  int rank_;
  std::vector<Location> locations_;
  std::vector<int> others_;
  int most_ranks_ = 0;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_TOPOLOGY_H_
