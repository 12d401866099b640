#include "base/mapping.h"

#include <sys/mman.h>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shoal {

absl::StatusOr<Mapping> Mapping::Create(int fd, size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) return ErrnoError(absl::StrCat("mapping ", size, " shared bytes"));
  return Mapping(static_cast<std::byte*>(data), size);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace shoal
