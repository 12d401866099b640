#ifndef SHOAL_BASE_THREAD_H_
#define SHOAL_BASE_THREAD_H_

#include <functional>
#include <thread>

#include "absl/status/statusor.h"

namespace shoal {

// Starts a thread called `name` (15 characters at most) that takes no asynchronous signals, so
// that they reach the program's own threads.
absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body);

// Whether StartThread started the calling thread.
bool OnBackgroundThread();

}  // namespace shoal

#endif  // SHOAL_BASE_THREAD_H_
