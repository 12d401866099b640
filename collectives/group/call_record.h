// A rank's last calls, in memory that the ranks of its machine and `shoal status` can read, also
// once it is dead. A rank writes its own part and never waits for a reader. No peer polls that
// part, so its cache lines stay with the writer.

#ifndef SHOAL_COLLECTIVES_GROUP_CALL_RECORD_H_
#define SHOAL_COLLECTIVES_GROUP_CALL_RECORD_H_

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "base/deadline.h"
#include "collectives/buffer.h"
#include "collectives/call.h"
#include "collectives/group/record_layout.h"
#include "collectives/group/record_memory.h"
#include "collectives/route.h"
#include "collectives/signature.h"
#include "collectives/topology.h"

namespace shoal {

// "all_reduce(1024 x float32, SUM)", or "send(4 x int64, destination 2, tag 0)".
std::string Describe(const Signature& signature);

// A message's peer is in `root`, its bytes in `longest` and its tag in `balance`.
inline Signature SignatureOfMessage(Operation operation, const Buffer& buffer, int peer,
                                    int64_t tag) {
  return {operation, buffer.dtype, {}, 0, peer, buffer.bytes(), static_cast<uint64_t>(tag)};
}

// A call that has been handed to NCCL. The record keeps its fields as they are given.
struct ForwardedCall {
  // The flag of an entry that only tells peers something. Reports pass over it.
  static constexpr uint8_t kNoCall = 4;

  Signature signature;
  uint64_t number = 0;  // Counts collectives, or the messages of one direction with one peer.
  uint64_t hash = 0;    // A running value, by which ranks can be compared at any call.
  uint8_t flags = 0;
};

// Ranks are numbered as in the group. Thread-safe, and usable at any time, but for the two sections
// that say otherwise. Never touched by a forked child.
class CallRecord {
 public:
  // `topology` must outlive this.
  explicit CallRecord(const Topology& topology)
      : topology_(topology), waited_for_(topology.size()) {}

  // `memory` must hold its memory. Close lets go of it: the counters keep their values, nothing
  // more is written, and no entry is found.
  void Open(std::unique_ptr<RecordMemory> memory);
  void Close();

  // The collectives on the host that have begun.
  uint64_t calls() const { return calls_.load(std::memory_order_relaxed); }

  // ---- Collectives on the host: for one thread at a time, between Open and Close.

  // Returns the call's number.
  uint64_t Begin(const Call& call) {
    const Collective& c = call.collective();
    const uint64_t number = calls() + 1;
    calls_.store(number, std::memory_order_relaxed);
    const uint8_t flags = call.refusal().ok() ? 0 : Signature::kRefused;
    Write(Running(), number,
          {c.operation, call.dtype(), c.reduction.op, flags, c.root, call.longest()});
    own_->collective_count.store(number, std::memory_order_release);
    lasts_ = call.longest() > kInstantBytes;
    return number;
  }

  void End(Route route) {
    record::Entry& entry = Running();
    entry.route.store(static_cast<uint8_t>(route), std::memory_order_relaxed);
    lasts_ |= route > Route::kInPlace;
    Finish(entry, record::State::kDone,
           lasts_ ? record::Now() : entry.began.load(std::memory_order_relaxed));
  }

  void EndInFailure() { Finish(Running(), record::State::kFailed, record::Now()); }

  // Adds a wait of the running collective that ended when `rank` arrived. If that is a neighbour
  // which has been waiting for another machine, the wait is counted for the rank there.
  void AddCollectiveWait(int rank, Duration duration);

  // The rank of the running collective's last such wait, or else this one.
  int last_awaited() const { return awaited_in_ == calls() ? awaited_ : topology_.rank(); }

  // Says that the running collective is about to sleep.
  void NoteSleep();

  // Whether a neighbour had to wait in one of the last two steps. The last to arrive did not.
  void NoteWaitInStep(uint64_t step) {
    own_->waited_in_step[step % 2].store(step, std::memory_order_relaxed);
  }
  bool WaitedInStep(int index, uint64_t step) const {
    return memory_->region(index).waited_in_step[step % 2].load(std::memory_order_relaxed) == step;
  }

  // ---- Messages on the host: for one thread at a time, between Open and Close.

  // A pending message keeps its entry however many others follow it. Null if too many are pending.
  record::Entry* BeginMessage(const Signature& message);
  void EndMessage(record::Entry* entry, int peer, bool ok);

  // For a message that BeginMessage gave no entry, once a thread is blocked on it.
  record::Entry* ListMessage(const Signature& message);

  // Says that this thread is about to sleep until the message ends.
  void NoteSleep(record::Entry& message);

  // BeginMessage and EndMessage at once, for a send that needed no wait.
  void AddSentMessage(const Signature& message);

  // Does nothing for kAnySource.
  void AddMessageWait(int rank, Duration duration) {
    if (rank >= 0) own_waits_[rank].fetch_add(duration.count(), std::memory_order_relaxed);
  }

  // ---- Calls that are forwarded to NCCL. They have an order of their own, with positions from 1.

  // Reserves their memory. Call it before the first AppendForwarded.
  absl::Status OpenForwarded();
  void AppendForwarded(const ForwardedCall& call);

  // How many `rank` has appended. 0 for a rank of another machine.
  uint64_t ForwardedCount(int rank) const;

  // Nothing if `rank` has not come that far, or if a later call has replaced the entry.
  std::optional<ForwardedCall> ReadForwarded(int rank, uint64_t position) const;

  // ---- Waiting.

  // Started calls that have not begun to run, and threads that are blocked until one ends.
  void AddQueued(int change) { Add(&record::RankRecord::queued, change); }
  void AddWaiters(int change);

  // The ranks for which the running collective has been waiting long, if any.
  void NoteLateRanks(absl::Span<const int> ranks);

  // Whether `rank` is a neighbour that has noted late ranks in the collective that this one runs.
  bool WaitsInTurn(int rank) const;

  // Whether `rank` is a neighbour that an earlier collective keeps waiting for another machine.
  bool HeldUpByAnotherMachine(int rank) const;

  // "call 118, all_reduce(1024 x float32, SUM)". Empty before the first.
  std::string NameLastCollective() const;

  // How long this rank has waited for each.
  std::vector<Duration> waited_for() const;

  // True if no rank of this machine has warned of a wait since `began`, nor of `collective`, which
  // is 0 for a message. This rank must then do so.
  bool ClaimWarning(int64_t began, uint64_t collective);

  void SetDescription(absl::string_view description);
  void NoteFailure(absl::string_view text) const;  // Only the first is kept.

  // A sentence about the last call of `rank`, without its subject: "had last finished call 117,
  // barrier, 38s earlier". Empty if nothing is known.
  std::string LastCallOf(int rank) const;

 private:
  // A call of this size that waits for nobody ends in the tick in which it began, or the next.
  static constexpr size_t kInstantBytes = 16 << 10;

  // Entries are kept for messages that a thread is blocked on, and for those that end at once.
  static constexpr size_t kMostPosted = record::kMessages - 32;
  static constexpr size_t kMostListed = record::kMessages - 8;

  record::Entry& Running() { return own_->collectives[calls() % record::kCollectives]; }

  template <typename Entry>
  static void Replace(Entry& entry, std::atomic<uint64_t>& guard, const Signature& signature) {
    const auto words = std::bit_cast<std::array<uint64_t, 3>>(signature);
    guard.store(0, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_release);  // Pairs with a reader's second look.
    entry.signature[0].store(words[0], std::memory_order_relaxed);
    entry.signature[1].store(words[1], std::memory_order_relaxed);
    entry.signature[2].store(words[2], std::memory_order_relaxed);
    entry.began.store(record::Now(), std::memory_order_relaxed);
  }

  static void Write(record::Entry& entry, uint64_t number, const Signature& signature) {
    Replace(entry, entry.number, signature);
    entry.state.store(record::State::kRunning, std::memory_order_relaxed);
    entry.awaited.store(0, std::memory_order_relaxed);
    entry.number.store(number, std::memory_order_release);
  }

  static void Finish(record::Entry& entry, record::State state, int64_t time) {
    entry.ended.store(time, std::memory_order_relaxed);
    entry.state.store(state, std::memory_order_release);
  }

  record::Entry& WriteMessage(const Signature& message);
  void Add(std::atomic<uint32_t> record::RankRecord::* counter, int change);

  // Needs the lock. Null if `rank` is of another machine, or this is closed.
  const record::RankRecord* RegionOf(int rank) const;

  record::RankRecord* own_ = nullptr;
  std::atomic<uint64_t> calls_{0};
  bool lasts_ = false;  // Whether the running collective may end in a later tick than it began.
  std::atomic<int64_t>* own_waits_ = nullptr;
  uint64_t awaited_in_ = 0;
  int awaited_ = 0;
  Duration longest_remote_wait_ = {};  // In the call that `own_->remote_wait_call` has.

  size_t next_message_ = 0;  // Where to look for a free entry.
  size_t listed_ = 0;        // Pending messages that have one.

  const Topology& topology_;
  mutable std::mutex mutex_;  // Keeps the memory mapped.
  std::unique_ptr<RecordMemory> memory_;
  std::vector<Duration> waited_for_;  // As it was at Close.
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GROUP_CALL_RECORD_H_
