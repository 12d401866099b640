// What Shoal does when Python exits with groups still open.

#ifndef SHOAL_BACKEND_TORCH_EXIT_H_
#define SHOAL_BACKEND_TORCH_EXIT_H_

#include <memory>

#include "backend/process_group.h"

namespace shoal::torch_adapter {

// Once, with the GIL. Callbacks take the GIL, so they are finished after the program's own exit
// handlers, while the interpreter is whole. Groups go on working, and are left once it has gone.
void InstallExitHooks();

// To be called before each join, which may leave threads behind even if it fails. A process that
// has never called it exits as it would without Shoal.
void NoteJoin();

// Has the exit leave `group`, if it is still open then. Thread-safe.
void LeaveAtExit(const std::shared_ptr<ProcessGroup>& group);

// Does both at once, for a process that will end by `os._exit`. Call it without the GIL.
void FinishAtExit();

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_EXIT_H_
