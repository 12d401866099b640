#include "backend/torch/errors.h"

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <chrono>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/callbacks.h"
#include "base/deadline.h"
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

bool OnMainThread() { return !OnBackgroundThread() && gettid() == getpid(); }

bool SignalHandlerRaised() {
  if (!OnMainThread() || Py_IsInitialized() == 0) return false;
  if (Clock::now() - last_signal_check < kSignalInterval) return false;
  last_signal_check = Clock::now();
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return false;
  PendingInterrupt() = std::make_exception_ptr(pybind11::error_already_set());
  return true;
}

void ParkIfPythonHasGone() {
  while (Py_IsInitialized() == 0 && !OnMainThread() && (InCallback() || !OnBackgroundThread())) {
    pause();
  }
}

template <typename Error>
Error MakeError(const absl::Status& status) {
  return Error(absl::StrCat("shoal: ", status.message()));
}

template <typename Error>
[[noreturn]] void Throw(const absl::Status& status) {
  RethrowInterrupt();
  ParkIfPythonHasGone();
  throw MakeError<Error>(status);
}

}  // namespace

void InstallInterruptCheck() { SetInterruptCheck(SignalHandlerRaised); }

void ParkThreadsThatOutlivePython() {
  static const std::terminate_handler usual = std::set_terminate([] {
    // Ending a thread unwinds it with no C++ exception. Anything else is a real fault.
    if (std::current_exception() == nullptr) ParkIfPythonHasGone();
    usual();
  });
}

void RethrowInterrupt() {
  if (OnMainThread() && PendingInterrupt()) {
    std::rethrow_exception(std::exchange(PendingInterrupt(), nullptr));
  }
}

void ThrowIfError(const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) Throw<c10::ValueError>(status);
  if (!status.ok()) Throw<c10::Error>(status);
}

void ThrowIfGroupError(const absl::Status& status) {
  if (!status.ok()) Throw<c10::DistBackendError>(status);
}

void ThrowIfStoreError(const absl::Status& status) {
  if (!status.ok()) Throw<c10::DistStoreError>(status);
}

std::exception_ptr GroupException(const absl::Status& status) {
  return status.ok() ? nullptr : std::make_exception_ptr(MakeError<c10::DistBackendError>(status));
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
