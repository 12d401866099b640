#include "base/status.h"

#include <cerrno>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace shoal {

absl::Status ErrnoError(absl::string_view action) {
  const int error = errno;
  const char* remedy = "";
  if (error == EMFILE) remedy = ". Raise the descriptor limit with `ulimit -n`";
  if (error == ENOMEM) remedy = ". Free some memory, or raise the limit with `ulimit -v`";
  if (error == EFBIG) remedy = ". Raise the file size limit with `ulimit -f`";
  return {absl::ErrnoToStatusCode(error),
          absl::StrCat(action, ": ", std::generic_category().message(error), remedy)};
}

absl::Status Annotate(absl::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status annotated(status.code(), absl::StrCat(context, ": ", status.message()));
  status.ForEachPayload(
      [&](absl::string_view type, const absl::Cord& value) { annotated.SetPayload(type, value); });
  return annotated;
}

}  // namespace shoal
