#ifndef SHOAL_IPC_FILE_SIZE_LIMIT_H_
#define SHOAL_IPC_FILE_SIZE_LIMIT_H_

#include <sys/resource.h>

#include <cerrno>
#include <cstdint>

namespace shoal::ipc {

// Whether `ulimit -f` lets this process grow a file to `size` bytes, or write to it that far. If
// not, sets errno to EFBIG. Ask first: the kernel's own refusal comes with SIGXFSZ, which kills a
// program that does not handle it. The limit applies to shared memory too.
inline bool FileMayReach(uint64_t size) {
  rlimit limit = {};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || size <= limit.rlim_cur) return true;
  errno = EFBIG;
  return false;
}

}  // namespace shoal::ipc

#endif  // SHOAL_IPC_FILE_SIZE_LIMIT_H_
