#include "rendezvous/file_watch.h"

#include <poll.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <array>

#include "absl/time/time.h"

namespace shoal {

FileWatch::FileWatch(const std::string& path)
    : inotify_(UninheritedFd::Open([] { return inotify_init1(IN_NONBLOCK | IN_CLOEXEC); })) {
  if (inotify_.valid() && inotify_add_watch(inotify_.get(), path.c_str(), IN_MODIFY) < 0) {
    inotify_ = {};
  }
}

uint64_t FileWatch::Ticket() {
  const std::lock_guard lock(mutex_);
  return notices_;
}

void FileWatch::Sleep(uint64_t ticket, Duration limit) {
  std::unique_lock lock(mutex_);
  if (listening_ || notices_ != ticket) {
    noticed_.wait_for(lock, limit, [&] { return notices_ != ticket; });
    return;
  }
  listening_ = true;
  lock.unlock();
  const bool noticed = AwaitNotice(limit);
  lock.lock();
  listening_ = false;
  if (noticed) {
    ++notices_;
    noticed_.notify_all();
  }
}

bool FileWatch::AwaitNotice(Duration limit) const {
  pollfd watched = {inotify_.get(), POLLIN};  // Without a descriptor, this is a plain sleep.
  const timespec timeout = absl::ToTimespec(absl::FromChrono(limit));
  if (ppoll(&watched, 1, &timeout, nullptr) <= 0) return false;
  // The kernel merges repeated events, so one read takes them all.
  std::array<char, 1024> events;
  return read(inotify_.get(), events.data(), events.size()) > 0;
}

}  // namespace shoal
