#ifndef SHOAL_ALLOCATOR_AVAILABLE_MEMORY_H_
#define SHOAL_ALLOCATOR_AVAILABLE_MEMORY_H_

#include <cstdint>
#include <string>

namespace shoal::allocator {

struct AvailableMemory {
  uint64_t bytes;
  const char* limited_by;  // "the machine" or "the cgroup".
};

// How much more this process can take before the kernel would kill something for it: the least of
// what the machine and each enclosing cgroup (v1 or v2) have free or can reclaim. A limit that
// can't be read is no limit. `root` is put in front of /proc and /sys.
AvailableMemory ReadAvailableMemory(const std::string& root = "");

}  // namespace shoal::allocator

#endif  // SHOAL_ALLOCATOR_AVAILABLE_MEMORY_H_
