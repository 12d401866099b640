#ifndef SHOAL_RENDEZVOUS_MACHINES_H_
#define SHOAL_RENDEZVOUS_MACHINES_H_

#include <vector>

#include "absl/status/statusor.h"
#include "rendezvous/rendezvous.h"

namespace shoal {

// Ranks that can pass descriptors to each other, and so can share memory.
struct Machine {
  std::vector<int> ranks;  // Ascending.
  bool other_user;  // Whether its first rank can see rank 0's socket, but may not connect to it.
};

// The same list on every rank, ordered by first rank. Ranks find each other by connecting: host
// names and launcher variables can't tell two containers, or two users, apart. Takes one round.
absl::StatusOr<std::vector<Machine>> FindMachines(Rendezvous& rendezvous);

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_MACHINES_H_
