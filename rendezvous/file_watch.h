#ifndef SHOAL_RENDEZVOUS_FILE_WATCH_H_
#define SHOAL_RENDEZVOUS_FILE_WATCH_H_

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>

#include "base/deadline.h"
#include "base/fork.h"

namespace shoal {

// Lets threads sleep until a file is written. Thread-safe.
//
//   ticket = Ticket(); if (the file is not yet as wanted) Sleep(ticket, limit);
//
// Notices can fail to come: for another machine's writes, or when the user has no inotify instance
// left. A sleep then lasts its limit, so a caller that keeps the limit short is also polling.
// Destruction can take milliseconds, as closing any inotify descriptor does.
class FileWatch {
 public:
  explicit FileWatch(const std::string& path);

  uint64_t Ticket();

  // Returns when the file has been written since the ticket was taken, after `limit`, or for no
  // reason.
  void Sleep(uint64_t ticket, Duration limit);

 private:
  bool AwaitNotice(Duration limit) const;

  UninheritedFd inotify_;
  std::mutex mutex_;
  std::condition_variable noticed_;
  uint64_t notices_ = 0;
  bool listening_ = false;  // One sleeper reads the descriptor, and wakes the rest.
};

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_FILE_WATCH_H_
