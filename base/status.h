// Helpers for absl::Status, the one way errors travel inside Shoal.

#ifndef SHOAL_BASE_STATUS_H_
#define SHOAL_BASE_STATUS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

#define SHOAL_RETURN_IF_ERROR(expression)                                          \
  do {                                                                             \
    if (absl::Status shoal_status = (expression); !shoal_status.ok()) [[unlikely]] \
      return shoal_status;                                                         \
  } while (false)

#define SHOAL_JOIN_TOKENS_INNER(a, b) a##b
#define SHOAL_JOIN_TOKENS(a, b) SHOAL_JOIN_TOKENS_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define SHOAL_ASSIGN_OR_RETURN_INNER(result, target, expression) \
  auto result = (expression);                                    \
  if (!result.ok()) [[unlikely]]                                 \
    return std::move(result).status();                           \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define SHOAL_ASSIGN_OR_RETURN(target, expression) \
  SHOAL_ASSIGN_OR_RETURN_INNER(SHOAL_JOIN_TOKENS(shoal_result_, __LINE__), target, expression)

namespace shoal {

// The error for a system call that has just failed: "<action>: <what errno means>", with the
// remedy where a resource limit is the cause.
absl::Status ErrnoError(absl::string_view action);

// `status` with "<context>: " in front of its message, and the same payloads. OK stays OK.
absl::Status Annotate(absl::string_view context, const absl::Status& status);

}  // namespace shoal

#endif  // SHOAL_BASE_STATUS_H_
