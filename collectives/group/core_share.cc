#include "collectives/group/core_share.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/fork.h"

namespace shoal::shm {
namespace {

struct SharesOfProcess {
  std::mutex mutex;
  std::vector<std::weak_ptr<const uint32_t>> cores;  // Of each group.
};

// Each CPU that `own` may use is divided among all who may use it.
uint32_t FairShare(absl::Span<const CoreShare::Claim> claims, const CpuAllowance& own) {
  double share = 0;
  for (size_t cpu = 0; cpu < 32 * own.affinity.size(); ++cpu) {
    const auto may_use = [cpu](const CpuAllowance& cpus) {
      return (cpus.affinity[cpu / 32] >> cpu % 32 & 1) != 0;
    };
    if (!may_use(own)) continue;
    share +=
        1 / static_cast<double>(std::ranges::count_if(claims, may_use, &CoreShare::Claim::cpus));
  }
  return static_cast<uint32_t>(share + 1e-6);  // Six thirds are two.
}

}  // namespace

CoreShare::Claim CoreShare::Claim::OfThisProcess() {
  Claim claim = {.cpus = CpuAllowance::OfThisProcess()};
  auto& shares = PerProcess<SharesOfProcess>();
  const std::lock_guard lock(shares.mutex);
  for (const std::weak_ptr<const uint32_t>& share : shares.cores) {
    if (const std::shared_ptr<const uint32_t> cores = share.lock()) {
      claim.cores_in_other_groups = std::min(claim.cores_in_other_groups, *cores);
    }
  }
  return claim;
}

CoreShare::CoreShare(absl::Span<const Claim> claims, int rank) {
  CpuAllowance all;
  for (const Claim& claim : claims) {
    all.Merge(claim.cpus);
    oversubscribed_ |= claim.cores_in_other_groups == 0;
  }
  const auto ranks = static_cast<uint32_t>(claims.size());
  const uint32_t cores =
      ranks > all.cores() ? 0
                          : std::clamp(FairShare(claims, claims[rank].cpus), 1U, all.quota / ranks);
  oversubscribed_ |= cores == 0;
  if (!oversubscribed_) {
    own_cores_ = static_cast<int>(std::min(cores, claims[rank].cores_in_other_groups));
  }

  cores_in_this_group_ = std::make_shared<const uint32_t>(cores);
  auto& shares = PerProcess<SharesOfProcess>();
  const std::lock_guard lock(shares.mutex);
  std::erase_if(shares.cores, [](const auto& share) { return share.expired(); });
  shares.cores.push_back(cores_in_this_group_);
}

}  // namespace shoal::shm
