// What the allocator's tests share.

#ifndef SHOAL_TESTS_CC_BLOCKS_H_
#define SHOAL_TESTS_CC_BLOCKS_H_

#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <functional>
#include <thread>

#include "allocator/allocator.h"
#include "tests/cc/gate.h"
#include "tests/cc/ranks.h"

namespace shoal::testing {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

// The allocator is one a process, so each test starts its own.
inline void InFreshProcess(const std::function<void()>& body) {
  RunProcesses(1, [&](int) { body(); });
}

inline BlockRef Filled(size_t size, int value) {
  BlockRef block = Allocate(size).value();
  std::memset(block->data, value, size);
  return block;
}

inline bool Holds(const BlockRef& block, int value) {
  return std::all_of(block->data, block->data + block->size,
                     [&](std::byte byte) { return byte == static_cast<std::byte>(value); });
}

// What the kernel says of the segments that this process has open.
struct OpenSegments {
  int count = 0;
  size_t resident_bytes = 0;
};

inline OpenSegments ListOpenSegments() {
  OpenSegments open;
  for (const auto& fd : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed_meanwhile;
    struct stat info = {};
    if (std::filesystem::read_symlink(fd, closed_meanwhile).string().starts_with("/memfd:shoal") &&
        stat(fd.path().c_str(), &info) == 0) {
      ++open.count;
      open.resident_bytes += info.st_blocks * 512;
    }
  }
  return open;
}

inline bool Eventually(const std::function<bool()>& condition) {
  for (const Deadline deadline = Patiently(); !condition();) {
    if (deadline.Expired()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_BLOCKS_H_
