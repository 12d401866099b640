#ifndef SHOAL_COLLECTIVES_GROUP_CORE_SHARE_H_
#define SHOAL_COLLECTIVES_GROUP_CORE_SHARE_H_

#include <cstdint>
#include <memory>

#include "absl/types/span.h"
#include "base/cpus.h"

namespace shoal::shm {

// How a machine's cores divide among the ranks of a group. A small group may be part of a large
// job, so the groups that its ranks' processes are already in count too.
class CoreShare {
 public:
  // What a rank tells the others when it joins.
  struct Claim {
    static Claim OfThisProcess();

    CpuAllowance cpus;
    uint32_t cores_in_other_groups = UINT32_MAX;  // The least. 0 if one is oversubscribed.
  };

  // `claims` has one entry for each rank. Later claims of this process reflect this share for as
  // long as it lives.
  CoreShare(absl::Span<const Claim> claims, int rank);

  // Whether ranks outnumber the cores that they may use. The same on all ranks.
  bool oversubscribed() const { return oversubscribed_; }

  // How many cores this rank has to itself, and at least one. It may differ between ranks.
  int own_cores() const { return own_cores_; }

 private:
  std::shared_ptr<const uint32_t> cores_in_this_group_;
  bool oversubscribed_ = false;
  int own_cores_ = 1;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_GROUP_CORE_SHARE_H_
