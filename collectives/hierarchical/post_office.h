// Sends and receives in a group that spans machines.
//
// A message travels as frames, each an envelope and some of its bytes. Gloo sees only frames,
// whose receives have room for the largest, and never the caller's memory. The receiving process
// answers the last frame with a receipt, whether or not the receive is posted. That ends the send,
// so its rank may exit at once.
//
// A thread can wait for only one of Gloo's requests, so each direction of a pair has a thread,
// started on first use. The sender rings a doorbell to have the receiver start its own.

#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_POST_OFFICE_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_POST_OFFICE_H_

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "base/deadline.h"
#include "collectives/gloo/network.h"
#include "collectives/hierarchical/parcel.h"
#include "collectives/hierarchical/scratch.h"
#include "collectives/hierarchical/sorting_room.h"
#include "collectives/hierarchical/watch.h"
#include "collectives/transfer.h"

namespace shoal::hierarchical {

// Thread-safe. Post and FinishTransfers are Communicator's.
class PostOffice {
 public:
  // `mesh` joins all ranks, or is null if there is one. Both must outlive this.
  PostOffice(Watch& watch, Network* mesh, size_t frame_bytes);
  PostOffice(const PostOffice&) = delete;
  PostOffice& operator=(const PostOffice&) = delete;

  void Post(std::shared_ptr<Transfer> transfer);
  absl::Status FinishTransfers(Duration timeout, Deadline deadline);

  // Answers doorbells, and fails the group if a transfer is overdue or needs a rank that is gone.
  // Once it has failed, ends all transfers. To be called at every tick.
  void Tend();

  // Ends all transfers and the threads. Must be called before destruction, while `watch` runs.
  void Close();

 private:
  // One direction between this rank and a peer. Two frames are under way at once.
  struct Line {
    std::array<Scratch, 2> frames;
    std::array<Parcel, 2> parcels;
    std::byte receipt_byte{1};
    Parcel receipt;
    std::thread thread;  // Once started, it alone uses the above.
  };

  struct Peer {
    Line to;
    Line from;
    std::list<std::shared_ptr<Transfer>> sends;
    std::condition_variable changed;
    std::byte ring{1};
    Parcel ringing;
    std::byte rung{0};
    Letterbox doorbell;
  };

  bool stopped() { return closed_ || !watch_.failure().ok(); }

  // These need the mutex.
  void Staff(Line& line, const char* name, void (PostOffice::*serve)(int), int peer);
  absl::Status CheckTransfers();
  std::vector<std::shared_ptr<Transfer>> PendingTransfers() const;
  void EndAll(const absl::Status& status);

  void Write(int destination);
  bool WriteMessage(int destination, const Transfer& send);
  void Read(int source);
  bool ReadMessage(int source, size_t& frame);
  bool Await(Parcel& parcel, int peer);

  Watch& watch_;
  Network* const mesh_;
  const size_t frame_bytes_;
  std::mutex mutex_;  // Also held whenever a transfer's buffer is touched.
  SortingRoom sorting_room_;
  std::vector<Peer> peers_;
  size_t pending_sends_ = 0;
  std::condition_variable posted_;
  std::atomic<bool> closed_{false};
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_POST_OFFICE_H_
