#include "allocator/available_memory.h"

#include <fcntl.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/unique_fd.h"

namespace shoal::allocator {
namespace {

// Cgroup v1 writes "no limit" as a number above this.
constexpr uint64_t kNoLimit = uint64_t{1} << 62;

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* reclaimable;  // Keys of memory.stat, with commas between them.
};

constexpr CgroupFiles kVersion1 = {"/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                                   "/memory.usage_in_bytes",
                                   "total_inactive_file,total_active_file"};
constexpr CgroupFiles kVersion2 = {"/sys/fs/cgroup", "/memory.max", "/memory.current",
                                   "inactive_file,active_file,slab_reclaimable"};

std::string ReadFile(const std::string& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> chunk;
  for (ssize_t size = 0; fd.valid() && (size = read(fd.get(), chunk.data(), chunk.size())) > 0;) {
    text.append(chunk.data(), size);
  }
  return text;
}

// The number after `key` on the first line that starts with it.
std::optional<uint64_t> NumberAfter(absl::string_view key, absl::string_view text) {
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    if (!absl::ConsumePrefix(&line, key)) continue;
    absl::ConsumeSuffix(&line, "kB");
    uint64_t number = 0;
    if (absl::SimpleAtoi(line, &number)) return number;
    break;
  }
  return std::nullopt;
}

uint64_t AvailableInMachine(const std::string& root) {
  const std::string info = ReadFile(root + "/proc/meminfo");
  if (const std::optional<uint64_t> kibibytes = NumberAfter("MemAvailable:", info)) {
    return (*kibibytes + NumberAfter("SwapFree:", info).value_or(0)) * 1024;
  }
  struct sysinfo totals = {};
  if (sysinfo(&totals) != 0) return kNoLimit;
  return (uint64_t{totals.totalram} + totals.totalswap) * totals.mem_unit;
}

// Goes up from `path` to the mount, which is all that a container may see of its own cgroup.
uint64_t AvailableInCgroup(const std::string& root, const CgroupFiles& files, std::string path) {
  uint64_t least = kNoLimit;
  while (true) {
    const std::string folder = root + files.mount + path;
    const uint64_t limit = NumberAfter("", ReadFile(folder + files.limit)).value_or(kNoLimit);
    if (limit < kNoLimit) {
      uint64_t used = NumberAfter("", ReadFile(folder + files.usage)).value_or(0);
      const std::string stat = ReadFile(folder + "/memory.stat");
      for (const absl::string_view key : absl::StrSplit(files.reclaimable, ',')) {
        used -= std::min(used, NumberAfter(key, stat).value_or(0));
      }
      least = std::min(least, limit - std::min(limit, used));
    }
    const size_t slash = path.rfind('/');
    if (slash == std::string::npos) return least;
    path.resize(slash);
  }
}

}  // namespace

AvailableMemory ReadAvailableMemory(const std::string& root) {
  AvailableMemory available = {AvailableInMachine(root), "the machine"};
  const std::string memberships = ReadFile(root + "/proc/self/cgroup");
  for (const absl::string_view line : absl::StrSplit(memberships, '\n')) {
    // "number:controllers:path", where v2 names no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || !(fields[1].empty() || absl::StrContains(fields[1], "memory"))) {
      continue;
    }
    const uint64_t bytes =
        AvailableInCgroup(root, fields[1].empty() ? kVersion2 : kVersion1, fields[2]);
    if (bytes < available.bytes) available = {bytes, "the cgroup"};
  }
  return available;
}

}  // namespace shoal::allocator
