#ifndef SHOAL_COLLECTIVES_MESSAGES_ACTIVE_PEERS_H_
#define SHOAL_COLLECTIVES_MESSAGES_ACTIVE_PEERS_H_

#include <atomic>
#include <bit>
#include <cstdint>
#include <vector>

#include "collectives/group/group_segment.h"
#include "collectives/topology.h"

namespace shoal {

// The peers whose channels are worth a look, so that a message costs no more in a large group than
// in a small one. A peer on this machine joins them by setting its bit in this rank's header.
// Peers on other machines are always among them. For one thread at a time.
class ActivePeers {
 public:
  ActivePeers(const Topology& topology, const shm::GroupSegment& segment)
      : topology_(topology), words_(segment.own_header().active_peers.data()) {
    for (int rank = 0; rank < topology.size(); ++rank) {
      if (!topology.IsNeighbour(rank)) remote_.push_back(rank);
    }
  }

  // Calls `look(rank)` for each, which says whether anything moved. True if anything did.
  template <typename Look>
  bool ForEach(Look look) {
    bool moved = false;
    int quiet = 0;
    for (size_t first = 0; first < topology_.neighbours().size(); first += 64) {
      std::atomic<uint64_t>& word = words_[first / 64];
      for (uint64_t bits = word.load(std::memory_order_acquire); bits != 0; bits &= bits - 1) {
        const int index = std::countr_zero(bits);
        const int rank = topology_.neighbours()[first + index];
        if (look(rank)) {
          moved = true;
        } else if (++quiet > kQuietPeersKept || dropping_) {
          word.fetch_and(~(uint64_t{1} << index));
          std::atomic_thread_fence(std::memory_order_seq_cst);  // See ShmChannel::Notify.
          if (!look(rank)) continue;
          word.fetch_or(uint64_t{1} << index);
          moved = true;
        }
      }
    }
    dropping_ = quiet > kQuietPeersKept;
    for (const int rank : remote_) moved |= look(rank);
    return moved;
  }

 private:
  // Looking at a few quiet rings is cheaper than to have their peers set their bits again. Once
  // there are more, all are dropped, so that those in use get the places.
  static constexpr int kQuietPeersKept = 8;

  const Topology& topology_;
  std::atomic<uint64_t>* const words_;
  std::vector<int> remote_;
  bool dropping_ = false;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_MESSAGES_ACTIVE_PEERS_H_
