// Where an absl::Status becomes an exception, and Ctrl-C a KeyboardInterrupt.

#ifndef SHOAL_BACKEND_TORCH_ERRORS_H_
#define SHOAL_BACKEND_TORCH_ERRORS_H_

#include <exception>

#include "absl/status/status.h"
#include "base/deadline.h"

using PyObject = struct _object;  // NOLINT(bugprone-reserved-identifier): as in Python.h.

namespace shoal::torch_adapter {

// Makes Shoal's waits on Python's main thread run signal handlers. If one raises, the wait ends,
// and the Throw functions below rethrow that in place of the wait's own error.
void InstallInterruptCheck();

// For a process that is exiting: from now on a callback's wait for its peers is interrupted after
// `limit`.
void LimitWaitsOfCallbacks(Duration limit);

// Starts that limit anew for this thread, which is issuing another call.
void RestartWaitLimit();

// For the start of Python's exit. From then on, Python before 3.14 ends any other thread that asks
// for the GIL, and inside one of torch's bindings that aborts the process. After this call, such a
// thread (a daemon that is returning from a collective) sleeps until the process ends.
void ParkThreadsThatOutlivePython();

// For a process that will end by `os._exit`. After this call, a daemon thread whose call fails
// sleeps until then, as it would if Python had been finalized.
void ParkThreadsThatGetErrors();

// For a wait that returns no status.
void RethrowInterrupt();

// Adds `GroupError` to the module: the subclass of DistBackendError for a status with a Failure.
void BindGroupError(PyObject* module);

// DistBackendError and DistStoreError, which are RuntimeErrors.
void ThrowIfGroupError(const absl::Status& status);
void ThrowIfStoreError(const absl::Status& status);

// The same as a Python exception, which autograd passes on unchanged. It takes the GIL.
void RaiseIfGroupError(const absl::Status& status);

// What ThrowIfGroupError would throw, Ctrl-C aside. Null for OK.
std::exception_ptr GroupException(const absl::Status& status);

// The exception being handled, as a status.
absl::Status CaughtError(absl::StatusCode code);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_ERRORS_H_
