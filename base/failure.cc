#include "base/failure.h"

#include <array>

#include "absl/strings/cord.h"
#include "base/wire.h"

namespace shoal {
namespace {

constexpr absl::string_view kFailurePayload = "shoal/Failure";

struct KindInfo {
  const char* name;
  absl::StatusCode code;
};

// In the order of Failure::Kind.
constexpr std::array<KindInfo, 6> kKinds = {{
    {"died", absl::StatusCode::kUnavailable},
    {"left", absl::StatusCode::kUnavailable},
    {"timeout", absl::StatusCode::kDeadlineExceeded},
    {"disagreement", absl::StatusCode::kFailedPrecondition},
    {"aborted", absl::StatusCode::kAborted},
    {"interrupted", absl::StatusCode::kCancelled},
}};

std::string PayloadOf(const absl::Status& status) {
  return std::string(status.GetPayload(kFailurePayload).value_or(absl::Cord()));
}

}  // namespace

std::optional<Failure> Failure::Of(const absl::Status& status) {
  const std::string payload = PayloadOf(status);
  absl::string_view rest = payload;
  Failure failure = {.text = std::string(status.message())};
  if (!DecodePrefix(rest, failure.kind, failure.call) ||
      static_cast<size_t>(failure.kind) >= kKinds.size()) {
    return std::nullopt;
  }
  for (int rank = 0; DecodePrefix(rest, rank);) failure.ranks.push_back(rank);
  return failure;
}

absl::Status Failure::ToStatus(std::optional<absl::StatusCode> code) const {
  std::string payload = Encode(kind, call);
  for (const int rank : ranks) payload += Encode(rank);
  absl::Status status(code.value_or(kKinds[static_cast<size_t>(kind)].code), text);
  status.SetPayload(kFailurePayload, absl::Cord(payload));
  return status;
}

const char* NameOf(Failure::Kind kind) { return kKinds[static_cast<size_t>(kind)].name; }

std::string EncodeError(const absl::Status& error, size_t most_bytes) {
  std::string bytes =
      Encode(static_cast<uint8_t>(error.code()), PayloadOf(error).substr(0, most_bytes / 2));
  return bytes.append(std::string(error.message()), 0, most_bytes - bytes.size());
}

absl::Status DecodeError(absl::string_view bytes) {
  uint8_t code = 0;
  std::string payload;
  if (!DecodePrefix(bytes, code, payload) || code == 0) {
    return absl::DataLossError("a peer has failed, and its message is damaged");
  }
  absl::Status error(static_cast<absl::StatusCode>(code), bytes);
  if (!payload.empty()) error.SetPayload(kFailurePayload, absl::Cord(payload));
  return error;
}

}  // namespace shoal
