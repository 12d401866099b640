#ifndef SHOAL_BACKEND_RESERVATION_H_
#define SHOAL_BACKEND_RESERVATION_H_

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/sequencer.h"
#include "base/fork.h"

namespace shoal {

// Keeps a position in the order of one or more groups' collectives, for calls that a callback will
// issue later and on another thread. Calls that are issued in the meantime are queued behind that
// position until the reservation is destroyed. So every rank runs them in one order, however soon
// its callback runs. Thread-safe.
class Reservation {
 public:
  Reservation() = default;
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

  ~Reservation() {
    if (stamp_.inherited()) return;
    for (const std::weak_ptr<Sequencer>& entry : sequencers_) {
      if (const std::shared_ptr<Sequencer> sequencer = entry.lock()) sequencer->Release(this);
    }
  }

  // Reserves the position that a call issued now would get, unless this group has one already.
  // ProcessGroup::Reserve calls it.
  void Add(const std::shared_ptr<Sequencer>& sequencer) {
    if (stamp_.inherited()) return;
    const std::lock_guard lock(mutex_);
    const auto same = [&](const auto& other) { return other.lock() == sequencer; };
    if (std::ranges::any_of(sequencers_, same)) return;
    sequencer->Reserve(this);
    sequencers_.push_back(sequencer);
  }

  // Runs `body`, whose calls on this thread take the reserved positions.
  void Use(absl::FunctionRef<void()> body) const { Sequencer::IssueFor(this, body); }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Sequencer>> sequencers_;
  const ProcessStamp stamp_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_RESERVATION_H_
