// Why a group has failed, as a value:
//
//   if (const std::optional<shoal::Failure> failure = shoal::Failure::Of(status)) {
//     if (failure->kind == shoal::Failure::Kind::kDied) Replace(failure->ranks);
//   }

#ifndef SHOAL_BASE_FAILURE_H_
#define SHOAL_BASE_FAILURE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace shoal {

struct Failure {
  enum class Kind : uint8_t {
    kDied,          // `ranks` were killed or crashed.
    kLeft,          // They exited or destroyed the group while others still needed them.
    kTimeout,       // They were late.
    kDisagreement,  // They made a call that does not match the others'.
    kAborted,       // They gave up: by Abort, or for an error of their own.
    kInterrupted,   // They got Ctrl-C.
  };

  // The failure that `status` reports. Nothing if it is OK, or an error that fails no group.
  static std::optional<Failure> Of(const absl::Status& status);

  // A status that carries this, with `code` or else the usual one for the kind.
  absl::Status ToStatus(std::optional<absl::StatusCode> code = std::nullopt) const;

  Kind kind = Kind::kAborted;
  std::vector<int> ranks;  // In the whole job: see GroupOptions::global_ranks.
  uint64_t call = 0;       // How many collectives the rank that noticed had begun.
  std::string text;        // The status's message.
};

// "died", "left", "timeout", "disagreement", "aborted" or "interrupted".
const char* NameOf(Failure::Kind kind);

// An error with its Failure, as ranks exchange it. The text is cut so that `most_bytes` is enough.
std::string EncodeError(const absl::Status& error, size_t most_bytes = SIZE_MAX);

// Never OK, whatever the bytes.
absl::Status DecodeError(absl::string_view bytes);

}  // namespace shoal

#endif  // SHOAL_BASE_FAILURE_H_
