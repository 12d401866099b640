#include "base/cpus.h"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <string>

#include "absl/strings/match.h"

namespace shoal {
namespace {

uint32_t WholeCores(std::istream& quota_in, std::istream& period_in) {
  int64_t quota = 0;
  int64_t period = 0;
  // No limit reads "max" or -1.
  if (!(quota_in >> quota) || !(period_in >> period) || quota <= 0 || period <= 0) {
    return UINT32_MAX;
  }
  return static_cast<uint32_t>(std::clamp<int64_t>(quota / period, 1, UINT32_MAX));
}

uint32_t QuotaAt(const std::string& root, const std::string& group) {
  std::ifstream v2(root + "/sys/fs/cgroup" + group + "/cpu.max");
  if (v2) return WholeCores(v2, v2);
  std::ifstream quota(root + "/sys/fs/cgroup/cpu" + group + "/cpu.cfs_quota_us");
  std::ifstream period(root + "/sys/fs/cgroup/cpu" + group + "/cpu.cfs_period_us");
  return WholeCores(quota, period);
}

}  // namespace

uint32_t CgroupQuota(const std::string& root) {
  uint32_t quota = QuotaAt(root, "");
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool controls_cpu = absl::StartsWith(line, "0::") || absl::StrContains(line, ":cpu:") ||
                              absl::StrContains(line, ":cpu,");
    if (!controls_cpu || !absl::StrContains(line, '/')) continue;
    for (std::string group = line.substr(line.find('/')); !group.empty();
         group.resize(group.rfind('/'))) {
      quota = std::min(quota, QuotaAt(root, group));
    }
  }
  return quota;
}

CpuAllowance CpuAllowance::OfThisProcess() {
  CpuAllowance allowance = {.quota = CgroupQuota()};
  if (sched_getaffinity(0, sizeof allowance.affinity,
                        reinterpret_cast<cpu_set_t*>(allowance.affinity.data())) != 0) {
    allowance.affinity.fill(UINT32_MAX);  // More CPUs than the mask holds.
  }
  return allowance;
}

void CpuAllowance::Merge(const CpuAllowance& other) {
  for (size_t i = 0; i < affinity.size(); ++i) affinity[i] |= other.affinity[i];
  quota = std::min(quota, other.quota);
}

uint32_t CpuAllowance::cores() const {
  uint32_t count = 0;
  for (const uint32_t word : affinity) count += std::popcount(word);
  return std::min(count, quota);
}

}  // namespace shoal
