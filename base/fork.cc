#include "base/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <vector>

namespace shoal {
namespace {

// Held across fork(), so that the list matches the descriptor table that the child copies.
constinit std::mutex uninherited_mutex;
constinit std::vector<int>* uninherited = nullptr;

}  // namespace

constinit std::atomic<uint64_t> ProcessStamp::current_{0};

ProcessStamp::ProcessStamp() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    uninherited = new std::vector<int>;
    pthread_atfork([] { uninherited_mutex.lock(); }, [] { uninherited_mutex.unlock(); },
                   [] {
                     current_.fetch_add(1, std::memory_order_relaxed);
                     for (const int fd : *uninherited) close(fd);
                     uninherited->clear();
                     uninherited_mutex.unlock();
                   });
  });
  generation_ = current_.load(std::memory_order_relaxed);
}

UninheritedFd UninheritedFd::Open(absl::FunctionRef<int()> open) {
  UninheritedFd result;
  const std::lock_guard lock(uninherited_mutex);
  result.fd_ = open();
  if (result.fd_ >= 0) uninherited->push_back(result.fd_);
  return result;
}

UninheritedFd::~UninheritedFd() {
  if (!valid()) return;
  const int saved_errno = errno;
  const std::lock_guard lock(uninherited_mutex);
  std::erase(*uninherited, fd_);
  close(fd_);
  errno = saved_errno;
}

}  // namespace shoal
