#include "base/library.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace shoal {

Library::Library(const char* name) : handle_(dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) status_ = absl::UnavailableError(dlerror());
}

void* Library::Find(const char* symbol) {
  if (!status_.ok()) return nullptr;
  void* found = dlsym(handle_, symbol);
  if (found == nullptr) {
    status_ = absl::UnavailableError(absl::StrCat("it is too old to have ", symbol));
  }
  return found;
}

}  // namespace shoal
