// The threads on which users' completion callbacks run, away from every lock and stream.
//
// Callbacks run one at a time in the order posted, so those that issue collectives do so in the
// same order on every rank. But a callback may wait for work that it started itself (PowerSGD
// does), and that work's own callback can't queue behind it: it is "nested", and gets another
// thread at once. Any other callback gets one after waiting behind a stuck one for seconds.

#ifndef SHOAL_BASE_CALLBACKS_H_
#define SHOAL_BASE_CALLBACKS_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "base/deadline.h"

namespace shoal {

// Runs and then destroys `callback` on a callback thread. Never blocks on another callback.
void PostCallback(std::function<void()> callback, bool nested);

// Keeps a thread ready, until the result is dropped, for a callback that somebody will wait for.
// PostCallback could not report that no thread can be started.
absl::StatusOr<std::shared_ptr<void>> ReserveCallbackThread();

// Whether the calling thread is running a callback.
bool InCallback();

// Waits until `deadline` for the callbacks posted so far. Those that are left, and any posted
// later, are neither run nor destroyed: for a process whose interpreter is about to go.
void StopCallbacks(Deadline deadline);

}  // namespace shoal

#endif  // SHOAL_BASE_CALLBACKS_H_
