#ifndef SHOAL_BACKEND_CUDA_WATCHDOG_H_
#define SHOAL_BACKEND_CUDA_WATCHDOG_H_

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/device_communicator.h"
#include "collectives/group/group_context.h"
#include "stream/event.h"

namespace shoal {

// Ends the work on a group's GPU stream when it never would: after a failure on any rank, an error
// of NCCL's, a peer's death or the timeout. Thread-safe.
class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  // `host` must live until Stop.
  explicit Watchdog(GroupContext& host) : host_(&host) {}

  // Adds a route whose work may be on the stream. The first starts the thread. `route` must live
  // until Stop.
  absl::Status Add(DeviceCommunicator& route);

  // Must be called. If the group has failed, the routes have been aborted when this returns.
  void Stop();

  // Watches over the work before `end`, which needs `peers`. Synchronizing with the event that it
  // returns also gives Check's result.
  Event Watch(Event end, std::string name, std::vector<int> peers, Duration timeout);

  // The group's failure, with any that the GPU has just met.
  absl::Status Check();

 private:
  struct Pending {
    Event end;
    std::string name;
    std::vector<int> peers;
    Duration timeout;
    std::optional<Deadline> deadline;  // These start once it is the oldest.
    std::optional<Deadline> grace;
    absl::Status absence;  // Of a peer, at the last look.
  };

  void Serve();

  // These need the lock.
  absl::Status CheckLocked();
  absl::Status CheckOldest();

  std::mutex mutex_;
  std::condition_variable stop_;
  GroupContext* host_;  // Null once stopped.
  std::deque<DeviceCommunicator*> routes_;
  std::deque<Pending> pending_;
  absl::Status failure_;
  std::thread thread_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_WATCHDOG_H_
