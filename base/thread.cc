#include "base/thread.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cerrno>
#include <csignal>
#include <string>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace shoal {
namespace {

constinit thread_local bool on_background_thread = false;

// pthread_create says EAGAIN both when there are too many threads and when it can't map a stack.
// This tells them apart, by mapping as much.
std::string RemedyForNoThread() {
  pthread_attr_t defaults;
  size_t stack_bytes = 0;
  size_t guard_bytes = 0;
  if (pthread_getattr_default_np(&defaults) == 0) {
    pthread_attr_getstacksize(&defaults, &stack_bytes);
    pthread_attr_getguardsize(&defaults, &guard_bytes);
    pthread_attr_destroy(&defaults);
  }
  const size_t bytes = stack_bytes + guard_bytes;
  void* const trial =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (trial != MAP_FAILED) {
    munmap(trial, bytes);
  } else if (errno == ENOMEM) {
    return absl::StrCat("There is no room for its stack of ", stack_bytes >> 10,
                        " KiB. Raise the memory limit with `ulimit -v` or `ulimit -d`, or lower "
                        "the stack size with `ulimit -s`");
  }
  return "Raise the process limit with `ulimit -u`, or the cgroup's pids.max";
}

}  // namespace

bool OnBackgroundThread() { return on_background_thread; }

absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGSYS, SIGPROF}) {
    sigdelset(&blocked, fault);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      on_background_thread = true;
      body();
    });
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("starting thread ", name, ": ", error.what(), ". ", RemedyForNoThread()));
  }
}

}  // namespace shoal
