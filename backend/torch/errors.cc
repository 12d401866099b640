#include "backend/torch/errors.h"

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>
#include <iterator>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/callbacks.h"
#include "base/deadline.h"
#include "base/failure.h"
#include "base/interrupt.h"
#include "base/thread.h"

namespace shoal::torch_adapter {
namespace {

// Taking the GIL can stall a wait for milliseconds, so it is not done at every look.
constexpr Duration kSignalInterval = std::chrono::milliseconds(50);

// Both are used only by the main thread. The exception is never destroyed, which needs Python.
std::exception_ptr& PendingInterrupt() {
  static auto* const pending = new std::exception_ptr;
  return *pending;
}
Clock::time_point last_signal_check;

// The portable wheel is built for glibc 2.28, which has no gettid().
bool OnMainThread() { return !OnBackgroundThread() && syscall(SYS_gettid) == getpid(); }

constinit std::atomic<Duration> callback_wait_limit{kForever};

constinit thread_local Clock::time_point first_check;
constinit thread_local Clock::time_point last_check;

// A wait makes this check every few milliseconds, so a long pause means that another has begun.
bool CallbackHasWaitedTooLong() {
  const Duration limit = callback_wait_limit.load();
  if (limit == kForever || !InCallback()) return false;
  const Clock::time_point now = Clock::now();
  if (now - std::exchange(last_check, now) > limit / 2) first_check = now;
  return now - first_check > limit;
}

bool SignalHandlerRaised() {
  if (!OnMainThread() || Py_IsInitialized() == 0) return false;
  if (Clock::now() - last_signal_check < kSignalInterval) return false;
  last_signal_check = Clock::now();
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return false;
  PendingInterrupt() = std::make_exception_ptr(pybind11::error_already_set());
  return true;
}

constinit std::atomic<bool> ends_without_finalizing{false};

void ParkIfPythonHasGone() {
  const bool gone = Py_IsInitialized() == 0 || ends_without_finalizing.load();
  while (gone && !OnMainThread() && (InCallback() || !OnBackgroundThread())) pause();
}

// The bytes in the first character of `text`, or 0 if that is not valid UTF-8. The portable wheel
// can't use std::codecvt for this, as old C++ libraries lack the facet.
int Utf8Length(absl::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  const int length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > std::ssize(text)) return 0;
  uint32_t code = lead & (0x7f >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3f);
  }
  constexpr uint32_t kLowest[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = 0xd800 <= code && code <= 0xdfff;
  return code >= kLowest[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

// Python would raise a UnicodeDecodeError in place of an error that quotes a path in another
// encoding. So each byte that is not part of valid UTF-8 is written as an escape.
std::string MessageOf(const absl::Status& status) {
  std::string message = "shoal: ";
  for (absl::string_view rest = status.message(); !rest.empty();) {
    const int length = Utf8Length(rest);
    if (length == 0) absl::StrAppend(&message, "\\x", absl::Hex(static_cast<uint8_t>(rest[0])));
    absl::StrAppend(&message, rest.substr(0, length));
    rest.remove_prefix(std::max(length, 1));
  }
  return message;
}

// Reaches Python as `GroupError`. Code of torch's that catches it first sees its base class.
class GroupError final : public c10::DistBackendError {
 public:
  GroupError(const std::string& message, Failure failure)
      : DistBackendError(message), failure_(std::move(failure)) {}

  // Needs the GIL.
  void SetPythonError() const {
    const pybind11::object error = python_class(what_without_backtrace());
    error.attr("kind") = NameOf(failure_.kind);
    error.attr("ranks") = failure_.ranks;
    PyErr_SetObject(python_class.ptr(), error.ptr());
  }

  static inline pybind11::handle python_class;

 private:
  Failure failure_;
};

[[noreturn]] void Throw(const std::exception_ptr& error) {
  RethrowInterrupt();
  ParkIfPythonHasGone();
  std::rethrow_exception(error);
}

}  // namespace

void InstallInterruptCheck() {
  SetInterruptCheck([] { return SignalHandlerRaised() || CallbackHasWaitedTooLong(); });
}

void LimitWaitsOfCallbacks(Duration limit) { callback_wait_limit = limit; }

void ParkThreadsThatGetErrors() { ends_without_finalizing = true; }

void RestartWaitLimit() {
  if (callback_wait_limit.load(std::memory_order_relaxed) != kForever) last_check = {};
}

void ParkThreadsThatOutlivePython() {
  static const std::terminate_handler usual = std::set_terminate([] {
    // Ending a thread unwinds it with no C++ exception. Anything else is a real fault.
    while (std::current_exception() == nullptr && Py_IsInitialized() == 0 && !OnMainThread()) {
      pause();
    }
    usual();
  });
}

void RethrowInterrupt() {
  if (OnMainThread() && PendingInterrupt()) {
    std::rethrow_exception(std::exchange(PendingInterrupt(), nullptr));
  }
}

void BindGroupError(PyObject* module) {
  const pybind11::object base =
      pybind11::module_::import("torch.distributed").attr("DistBackendError");
  GroupError::python_class = PyErr_NewExceptionWithDoc(
      "shoal.GroupError",
      "A group has failed.\n\n``kind`` is \"died\", \"left\", \"timeout\", \"disagreement\", "
      "\"aborted\" or \"interrupted\".\n``ranks`` lists the global ranks at fault.",
      base.ptr(), nullptr);
  pybind11::setattr(module, "GroupError", GroupError::python_class);
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11's signature.
  pybind11::register_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const GroupError& error) {
      error.SetPythonError();
    }
  });
}

void RaiseIfGroupError(const absl::Status& status) {
  try {
    ThrowIfGroupError(status);
  } catch (const GroupError& error) {
    const pybind11::gil_scoped_acquire gil;
    error.SetPythonError();
    throw pybind11::error_already_set();
  }
}

void ThrowIfGroupError(const absl::Status& status) {
  if (!status.ok()) Throw(GroupException(status));
}

void ThrowIfStoreError(const absl::Status& status) {
  if (!status.ok()) Throw(std::make_exception_ptr(c10::DistStoreError(MessageOf(status))));
}

std::exception_ptr GroupException(const absl::Status& status) {
  if (status.ok()) return nullptr;
  if (std::optional<Failure> failure = Failure::Of(status)) {
    return std::make_exception_ptr(GroupError(MessageOf(status), *std::move(failure)));
  }
  return std::make_exception_ptr(c10::DistBackendError(MessageOf(status)));
}

absl::Status CaughtError(absl::StatusCode code) {
  try {
    throw;
  } catch (const c10::Error& error) {
    return {code, error.what_without_backtrace()};
  } catch (const pybind11::error_already_set& error) {
    // A store written in Python runs signal handlers by itself.
    const pybind11::gil_scoped_acquire gil;
    if (!OnMainThread() || error.matches(PyExc_Exception)) return {code, error.what()};
    PendingInterrupt() = std::current_exception();
    return absl::CancelledError("interrupted");
  } catch (const std::exception& error) {
    return {code, error.what()};
  }
}

}  // namespace shoal::torch_adapter
