#ifndef SHOAL_BACKEND_JOIN_OVERRIDES_H_
#define SHOAL_BACKEND_JOIN_OVERRIDES_H_

#include <optional>
#include <vector>

#include "collectives/hierarchical/tuning.h"
#include "collectives/shm/tuning.h"

namespace shoal {

// What a group otherwise finds out for itself, for tests. All ranks must pass the same.
struct JoinOverrides {
  std::vector<std::vector<int>> machines;
  std::optional<shm::Tuning> shm_tuning;
  std::optional<hierarchical::Tuning> hierarchical_tuning;  // Also chooses that communicator.
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_JOIN_OVERRIDES_H_
