// Where an absl::Status becomes an exception, and Ctrl-C a KeyboardInterrupt.

#ifndef SHOAL_BACKEND_TORCH_ERRORS_H_
#define SHOAL_BACKEND_TORCH_ERRORS_H_

#include <exception>

#include "absl/status/status.h"

namespace shoal::torch_adapter {

// Makes Shoal's waits on Python's main thread run signal handlers. If one raises, the wait ends,
// and the Throw functions below rethrow that in place of the wait's own error.
void InstallInterruptCheck();

// For the start of Python's exit. From then on, Python before 3.14 ends any other thread that asks
// for the GIL, and inside one of torch's bindings that aborts the process. After this call, such a
// thread (a daemon that is returning from a collective) sleeps until the process ends.
void ParkThreadsThatOutlivePython();

// For a wait that returns no status.
void RethrowInterrupt();

// ValueError for InvalidArgument, and otherwise RuntimeError.
void ThrowIfError(const absl::Status& status);

// DistBackendError and DistStoreError, which are RuntimeErrors.
void ThrowIfGroupError(const absl::Status& status);
void ThrowIfStoreError(const absl::Status& status);

// What ThrowIfGroupError would throw, Ctrl-C aside. Null for OK.
std::exception_ptr GroupException(const absl::Status& status);

// The exception being handled, as a status.
absl::Status CaughtError(absl::StatusCode code);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_ERRORS_H_
