#ifndef SHOAL_COLLECTIVES_GROUP_GROUP_SEGMENT_H_
#define SHOAL_COLLECTIVES_GROUP_GROUP_SEGMENT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/group/core_share.h"
#include "collectives/group/layout.h"
#include "collectives/group/record_memory.h"
#include "ipc/shared_memory.h"
#include "rendezvous/rank_names.h"
#include "rendezvous/rendezvous.h"

namespace shoal::shm {

// One rank's view of the memory that a machine's ranks share. Thread-safe.
class GroupSegment {
 public:
  // Lets peers see this process's death before the kernel has freed its memory, which can take
  // seconds. The thread that makes one must live as long as the rank is in the group, and destroy
  // it. It is a robust mutex, which the kernel marks as soon as that thread ends.
  class ExitNotice {
   public:
    explicit ExitNotice(GroupSegment& segment);
    ExitNotice(const ExitNotice&) = delete;
    ExitNotice& operator=(const ExitNotice&) = delete;
    ~ExitNotice();

   private:
    pthread_mutex_t* held_ = nullptr;
  };

  // Takes two rounds of `rendezvous`, in which all of its ranks must take part, each with the
  // `members` of its own machine (ascending). Here, ranks are positions in `members`. The same
  // rounds give `record` its memory, unless it is null.
  static absl::StatusOr<std::unique_ptr<GroupSegment>> Create(Rendezvous& rendezvous,
                                                              absl::Span<const int> members,
                                                              RecordMemory* record = nullptr);

  // For a rank that shares memory with no other. It needs no memfd.
  static absl::StatusOr<std::unique_ptr<GroupSegment>> CreatePrivate(RankNames name);

  GroupSegment(const GroupSegment&) = delete;
  GroupSegment& operator=(const GroupSegment&) = delete;
  ~GroupSegment();

  int rank() const { return rank_; }
  int size() const { return names_.size(); }
  const RankNames& names() const { return names_; }
  const Layout& layout() const { return layout_; }

  // See CoreShare.
  bool oversubscribed() const { return cores_.oversubscribed(); }
  int own_cores() const { return cores_.own_cores(); }

  template <typename T>
  T& At(size_t offset) const {
    return *reinterpret_cast<T*>(base_ + offset);
  }
  GroupHeader& group() const { return At<GroupHeader>(0); }
  RankHeader& header(int rank) const { return At<RankHeader>(layout_.Region(rank)); }
  RankHeader& own_header() const { return header(rank_); }

  // Acquire: the failure's text was written before the word.
  bool failed() const { return group().failed_by.load(std::memory_order_acquire) != 0; }

  // Backs a range with pages: see ipc::SharedMemory::Reserve.
  absl::Status Reserve(size_t offset, size_t size) const;

  // Whether the process of `rank` still holds this memory. It costs a system call, so a rank that
  // waits asks about this many ranks at a time, and takes the others in turn.
  static constexpr int kRanksPerCheck = 16;
  bool Alive(int rank) const;

  // Whether it has left, or its ExitNotice says that it has died. Costs no system call.
  bool KnownToBeGone(int rank) const;

 private:
  GroupSegment(int rank, RankNames names, CoreShare cores,
               std::shared_ptr<ipc::SharedMemory> memory, std::byte* base);

  const int rank_;
  const RankNames names_;
  const Layout layout_;
  const CoreShare cores_;
  const std::shared_ptr<ipc::SharedMemory> memory_;  // Null if it is private.
  std::byte* const base_;
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_GROUP_GROUP_SEGMENT_H_
