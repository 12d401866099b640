#ifndef SHOAL_BASE_CPUS_H_
#define SHOAL_BASE_CPUS_H_

#include <array>
#include <cstdint>
#include <string>

namespace shoal {

// The processor time that one or more processes may use.
struct CpuAllowance {
  static CpuAllowance OfThisProcess();

  // Widens this to what either may use. Ranks are taken to share their tightest quota.
  void Merge(const CpuAllowance& other);

  uint32_t cores() const;

  std::array<uint32_t, 32> affinity = {};  // A bit for each CPU.
  uint32_t quota = UINT32_MAX;             // The cgroup's limit, in whole cores.
};

// The tightest CPU quota from this process's cgroup up to the root, in whole cores and at least
// one. UINT32_MAX if there is none. /proc and /sys are looked for under `root`.
uint32_t CgroupQuota(const std::string& root = "");

}  // namespace shoal

#endif  // SHOAL_BASE_CPUS_H_
