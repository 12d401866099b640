#ifndef SHOAL_BACKEND_SHRINKER_H_
#define SHOAL_BACKEND_SHRINKER_H_

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "backend/join_overrides.h"
#include "backend/process_group.h"
#include "collectives/group/group_context.h"
#include "collectives/shrink/survivor_agreement.h"

namespace shoal {

// Forms the successor of a group, as that was formed. Private to Shoal and its adapters.
// Thread-safe. Never touched by a forked child.
class Shrinker {
 public:
  struct Options {
    bool renumber = false;  // Whether the successor is the whole job, with global ranks from 0.
    std::optional<Duration> timeout;  // The successor's, if not the group's.

    // Runs on the successor's rank 0, before it joins. An attempt that fails may repeat it.
    std::function<absl::StatusOr<std::string>()> announce;
  };

  struct Successor {
    std::unique_ptr<ProcessGroup> group;
    std::string announcement;  // The same on all ranks.
  };

  // `context` must outlive every call.
  Shrinker(GroupContext& context, NetworkFactory network, JoinOverrides overrides);

  // ProcessGroup::Shrink, but `excluded` holds ranks within the group, and the caller shuts that
  // down.
  absl::StatusOr<Successor> Shrink(absl::Span<const int> excluded, const Options& options);

 private:
  absl::StatusOr<Successor> Join(Store& store, absl::Span<const int> members,
                                 const Options& options) const;

  GroupContext& context_;
  const NetworkFactory network_;
  const JoinOverrides overrides_;
  std::atomic<bool> busy_{false};
  std::optional<SurvivorAgreement> agreement_;  // From the first call on.
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_SHRINKER_H_
