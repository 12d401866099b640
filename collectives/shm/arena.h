#ifndef SHOAL_COLLECTIVES_SHM_ARENA_H_
#define SHOAL_COLLECTIVES_SHM_ARENA_H_

#include <memory>
#include <mutex>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/shm/layout.h"
#include "ipc/shared_memory.h"
#include "rendezvous/rank_names.h"
#include "rendezvous/rendezvous.h"

namespace shoal::shm {

// One rank's place in the memory that a machine's ranks share: who is still there, and whether
// the group has failed. Thread-safe.
class Arena {
 public:
  // Takes two rounds of `rendezvous`, in which all of its ranks must take part, each with the
  // `members` of its own machine (ascending). Here, ranks are positions in `members`.
  static absl::StatusOr<std::unique_ptr<Arena>> Create(Rendezvous& rendezvous,
                                                       absl::Span<const int> members);

  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  int rank() const { return rank_; }
  int size() const { return names_.size(); }
  const RankNames& names() const { return names_; }
  const Layout& layout() const { return layout_; }
  const ipc::SharedMemory& memory() const { return *memory_; }

  // Whether the ranks outnumber the cores that they may use. The same on all of them.
  bool crowded() const { return crowded_; }

  template <typename T>
  T& At(size_t offset) const {
    return *reinterpret_cast<T*>(base_ + offset);
  }
  GroupHeader& group() const { return At<GroupHeader>(0); }
  RankHeader& header(int rank) const { return At<RankHeader>(layout_.Region(rank)); }

  // Acquire: the failure's text was written before the word.
  bool failed() const { return group().failed_by.load(std::memory_order_acquire) != 0; }

  // The group's first failure, or OK.
  absl::Status failure() const;

  // Makes `cause` the group's failure unless it has one, wakes all ranks, and returns the first.
  absl::Status Fail(const absl::Status& cause);

  enum class Presence : uint8_t { kHere, kLeft, kDead };

  // Costs a system call. What a rank published before it went is visible after this says so.
  Presence PresenceOf(int rank) const;

  // The failure of a wait that needs `rank`, which is not here.
  absl::Status AbsenceError(int rank) const;

  // The failure of a wait for `late` ranks to do `what`.
  absl::Status TimeoutError(Duration timeout, absl::string_view late, absl::string_view what) const;

 private:
  Arena(int rank, RankNames names, bool crowded, std::shared_ptr<ipc::SharedMemory> memory);

  const int rank_;
  const RankNames names_;
  const Layout layout_;
  const bool crowded_;
  const std::shared_ptr<ipc::SharedMemory> memory_;
  std::byte* const base_;
  std::mutex failure_mutex_;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_ARENA_H_
