// How the ranks of a group talk while it shrinks, when its calls have failed and its store may have
// died with rank 0.
//
// A rank posts notes, and the others read them in the order posted. Within a machine they lie in a
// part of the group's memory that nothing else uses, so a rank that was stopped in the middle of a
// call can't touch them. To other machines they go over the control connections.

#ifndef SHOAL_COLLECTIVES_SHRINK_BROADCAST_LOG_H_
#define SHOAL_COLLECTIVES_SHRINK_BROADCAST_LOG_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/group/failure_detector.h"
#include "collectives/topology.h"

namespace shoal {

// For one thread at a time. Nothing here waits, and a rank may die or stop anywhere in it without
// holding up another.
class BroadcastLog {
 public:
  using Note = std::pair<int, std::string>;  // Its author, and its bytes.

  // `topology` must outlive this.
  explicit BroadcastLog(const Topology& topology);

  // The other calls are valid only between these two. The log keeps its place from one Open to the
  // next, but keeps the group's memory and connections only while it is open.
  absl::Status Open(std::shared_ptr<FailureDetector> detector);
  void Close() { detector_.reset(); }

  // All ranks of this machine can read the note, this one included, and so can the `readers` on
  // other machines. After an error nobody can.
  absl::Status Post(absl::string_view note, absl::Span<const int> readers);

  // The notes that have come since the last call.
  std::vector<Note> Read();

  // Whether `rank` has died or left. If so, the next Read gives the last that it has posted.
  bool HasGone(int rank) const;

  // For a rank on another machine: whether it now holds all that this rank had posted by the first
  // such call. If so, the next Read gives all that it had posted by then.
  bool HasReceived(int rank) { return detector_->control().Ping(rank); }

  // A word that the ranks of this machine share. It starts as 0.
  std::atomic<uint64_t>& machine_word() const;

 private:
  template <typename T>
  T& At(size_t offset) const;

  const Topology& topology_;
  std::shared_ptr<FailureDetector> detector_;

  // Each rank's notes are a linked list. These are the offsets of the links to follow next, for
  // each rank of this machine, and of the link that this rank sets next.
  std::vector<size_t> unread_;
  size_t unwritten_;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_SHRINK_BROADCAST_LOG_H_
