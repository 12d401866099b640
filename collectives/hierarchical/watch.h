// Who is still there, and whether the group has failed, across machines.
//
// Each rank sends every other one message, its farewell: the group's failure as soon as it knows
// of one, or else that it is leaving in good order. A connection that closes with no farewell is a
// death. So a rank that exits because of a failure is never taken for its cause.
//
// A wait on Gloo sees nothing but its own message, and ruins the connection if it times out. So a
// thread wakes such waits at every tick, to look for a failure, a deadline and Ctrl-C.

#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_WATCH_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_WATCH_H_

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/communicator.h"
#include "collectives/gloo/network.h"
#include "collectives/hierarchical/parcel.h"
#include "rendezvous/rank_names.h"

namespace shoal::hierarchical {

// Thread-safe.
class Watch {
 public:
  enum class Presence : uint8_t { kHere, kLeft, kDead };

  // `local` joins the ranks of this machine, and `mesh` all ranks. Both must outlive this. Either
  // is null where this rank would be alone in it.
  Watch(int rank, RankNames names, Communicator* local, Network* mesh);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  // Starts the thread, which also runs `chore` at every tick.
  absl::Status Start(std::function<void()> chore);

  // Says farewell, and stops the thread. Must be called before destruction.
  void Leave();

  int rank() const { return rank_; }
  const RankNames& names() const { return names_; }

  // Makes `cause` the group's failure unless it has one, tells all ranks, and returns the first.
  absl::Status Fail(const absl::Status& cause);
  absl::Status failure();

  Presence PresenceOf(int rank) const { return peers_[rank].presence.load(); }
  absl::Status AbsenceError(int rank) const;

  // Brackets the part of a collective that can't end unless every rank has begun that collective.
  // A rank that is gone fails the group only then, or by a wait for it: otherwise it may have
  // finished all that was asked of it.
  void BeginRollCall() { roll_call_.store(++calls_); }
  void EndRollCall() { roll_call_.store(0); }

  // Waits for `parcel`, to or from `rank`, and calls `look` every tick or two. An error, also one
  // of `look`, has failed the group. The parcel may then be pending still.
  absl::Status Await(Parcel& parcel, int rank, absl::FunctionRef<absl::Status()> look);

  // Fails the group for the reason why `rank`'s connection closed: its farewell, or the lack of
  // one, will soon tell. `broken` is what Gloo said.
  absl::Status Blame(int rank, const absl::Status& broken);

  // One Parcel::Wait, which is woken after a tick or two; or only after Rouse or a failure.
  bool Nap(Parcel& parcel) { return Sleep(parcel, /*light=*/true); }
  bool Doze(Parcel& parcel) { return Sleep(parcel, /*light=*/false); }

  // From now on, no wait lasts more than a tick or two.
  void Rouse();

  // Closes `network` on the thread, as Gloo takes milliseconds for each connection.
  void Retire(std::unique_ptr<Network> network);

 private:
  struct Farewell {
    uint64_t calls;  // The collectives that the rank has begun.
    uint32_t code;   // Of the failure, or 0.
    uint32_t length;
    std::array<char, 4079> text;
    uint8_t last;
  };

  struct Peer {
    std::atomic<Presence> presence{Presence::kHere};
    Farewell farewell = {};
    Letterbox letterbox;
    Parcel own_farewell;
  };

  struct Sleeper {
    Parcel* parcel;
    bool light;
    bool seen = false;  // At an earlier tick.
  };

  bool Sleep(Parcel& parcel, bool light);
  void SayFarewell(const absl::Status& cause);
  void Serve(const std::function<void()>& chore);
  void ReadFarewells();
  void CheckRollCall();

  const int rank_;
  const RankNames names_;
  Communicator* const local_;
  Network* const mesh_;

  std::mutex failure_mutex_;
  std::atomic<bool> failed_{false};
  absl::Status failure_;  // Written once, before `failed_`.
  Farewell farewell_ = {};
  std::vector<Peer> peers_;

  std::atomic<uint64_t> calls_{0};
  std::atomic<uint64_t> roll_call_{0};  // The number of the collective that is in one, or 0.
  uint64_t stuck_call_ = 0;             // The thread's own, like `stuck_ticks_`.
  int stuck_ticks_ = 0;

  std::mutex mutex_;
  std::condition_variable stop_;
  std::vector<Sleeper*> sleepers_;
  std::unique_ptr<Network> retired_;
  bool roused_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_WATCH_H_
