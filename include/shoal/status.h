// How Shoal reports errors, and how it takes timeouts.

#ifndef SHOAL_STATUS_H_
#define SHOAL_STATUS_H_

#include <chrono>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

// The API is in shoal::v1, and programs leave out the "v1". The library's own sources spell it out,
// because their internal classes have the same names.
#ifndef SHOAL_API_NAMESPACE
#define SHOAL_API_NAMESPACE shoal::inline v1
#endif

namespace SHOAL_API_NAMESPACE {

using Duration = std::chrono::nanoseconds;

// A timeout that never ends.
inline constexpr Duration kForever = Duration::max();

// The codes of Abseil and gRPC, with the same numbers.
enum class StatusCode : uint8_t {
  kOk,
  kCancelled,
  kUnknown,
  kInvalidArgument,
  kDeadlineExceeded,
  kNotFound,
  kAlreadyExists,
  kPermissionDenied,
  kResourceExhausted,
  kFailedPrecondition,
  kAborted,
  kOutOfRange,
  kUnimplemented,
  kInternal,
  kUnavailable,
  kDataLoss,
  kUnauthenticated,
};

// Success, or an error with a message. It is cheap to copy.
class [[nodiscard]] Status {
 public:
  // Success.
  Status() = default;
  Status(StatusCode code, std::string_view message);

  bool ok() const { return error_ == nullptr; }
  StatusCode code() const;
  std::string_view message() const;

  // "OK", or the code's name and the message.
  std::string ToString() const;

  // Throws std::runtime_error with that text, unless this is a success.
  void ThrowIfError() const;

 private:
  friend struct Access;
  struct Impl;

  std::shared_ptr<const Impl> error_;
};

std::ostream& operator<<(std::ostream& stream, const Status& status);

// A value, or the error that says why there is none. Asking for a value that is not there throws
// std::runtime_error.
template <typename T>
class [[nodiscard]] StatusOr {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor)
  StatusOr(Status error)
      : status_(error.ok() ? Status(StatusCode::kInternal, "a success has no value")
                           : std::move(error)) {}

  template <typename U = T>
    requires(std::is_convertible_v<U, T> && !std::is_same_v<std::remove_cvref_t<U>, Status>)
  StatusOr(U&& value)  // NOLINT(google-explicit-constructor)
      : value_(std::in_place, std::forward<U>(value)) {}

  bool ok() const { return status_.ok(); }
  const Status& status() const { return status_; }

  const T& value() const& {
    status_.ThrowIfError();
    return *value_;
  }
  T& value() & { return const_cast<T&>(std::as_const(*this).value()); }
  T value() && { return std::move(value()); }

  const T& operator*() const& { return value(); }
  T& operator*() & { return value(); }
  T operator*() && { return std::move(value()); }
  const T* operator->() const { return &value(); }
  T* operator->() { return &value(); }

 private:
  Status status_;
  std::optional<T> value_;
};

// Why a group has failed.
struct Failure {
  enum class Kind : uint8_t {
    kDied,          // `ranks` were killed or crashed.
    kLeft,          // They exited or destroyed the group while others still needed them.
    kTimeout,       // They were late.
    kDisagreement,  // They made a call that does not match the others'.
    kAborted,       // They gave up: by Abort, or for an error of their own.
    kInterrupted,   // They got Ctrl-C.
  };

  // The failure that `status` reports. Nothing for a success, or an error that fails no group.
  static std::optional<Failure> Of(const Status& status);

  Kind kind = Kind::kAborted;
  std::vector<int> ranks;  // In the whole job: see GroupOptions::global_ranks.
  uint64_t call = 0;       // How many collectives the rank that noticed had begun.
  std::string text;        // The status's message.
};

// "died", "left", "timeout", "disagreement", "aborted" or "interrupted".
const char* NameOf(Failure::Kind kind);

}  // namespace SHOAL_API_NAMESPACE

#endif  // SHOAL_STATUS_H_
