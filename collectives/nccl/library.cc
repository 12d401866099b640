#include "collectives/nccl/library.h"

#include "base/library.h"
#include "base/status.h"

namespace shoal::nccl {

absl::StatusOr<Functions> Load() {
  Library library("libnccl.so.2");
  Functions functions = {};
#define SHOAL_BIND(name, ...) library.Bind(#name, functions.name);
  SHOAL_NCCL_FUNCTIONS(SHOAL_BIND)
#undef SHOAL_BIND
  SHOAL_RETURN_IF_ERROR(Annotate("NCCL can't be loaded", library.status()));
  return functions;
}

}  // namespace shoal::nccl
