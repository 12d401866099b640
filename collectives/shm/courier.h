#ifndef SHOAL_COLLECTIVES_SHM_COURIER_H_
#define SHOAL_COLLECTIVES_SHM_COURIER_H_

#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/shm/arena.h"
#include "collectives/shm/mailroom.h"
#include "collectives/transfer.h"

namespace shoal::shm {

// Keeps a Mailroom moving: on the threads that post or wait, which is fastest, and otherwise on a
// thread of its own. That thread sleeps on the rank's mail bell, which is armed only while
// transfers are pending and nobody else is driving them. Thread-safe. The methods are
// Communicator's.
class Courier {
 public:
  explicit Courier(Arena& arena);
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  ~Courier();

  // The thread runs from the start, as peers' small sends may need it before this rank posts any.
  absl::Status Start();

  void Post(std::shared_ptr<Transfer> transfer);
  void Drive(const Transfer& transfer, Deadline deadline);
  absl::Status FinishTransfers(Duration timeout, Deadline deadline);

 private:
  void Serve();

  // Polls until `finished()`, or until nothing has moved for a while.
  template <typename Finished>
  void Poll(std::unique_lock<std::mutex>& lock, int peer, Finished finished);

  // Leaves what is pending to the thread: at a peer's next move if `urgent`, else at its next look.
  void HandOver(bool urgent);

  Arena& arena_;
  Bell& bell_;
  std::mutex mutex_;
  Mailroom mailroom_;
  int drivers_ = 0;
  bool posted_ = false;   // Since the thread last went to sleep.
  bool dormant_ = false;  // The thread sleeps with no time limit.
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_COURIER_H_
