#ifndef SHOAL_BACKEND_GROUP_INTERNALS_H_
#define SHOAL_BACKEND_GROUP_INTERNALS_H_

#include "backend/process_group.h"
#include "collectives/group/group_context.h"

namespace shoal {

// What Shoal's own layers above a group may know of it, and users may not.
struct GroupInternals {
  // Not for a forked child.
  static GroupContext& EngineOf(const ProcessGroup& group) { return group.context(); }
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_GROUP_INTERNALS_H_
