// Names the rank at fault when calls that were forwarded to NCCL can't end.
//
// A caller appends each call to its rank's record, and waits for nobody. A thread reads the records
// of this machine's ranks, trades reports with other machines over the control connections, and
// looks at who is present. It fails the group if ranks disagree, or if a rank has gone and
//   - its record shows that it never made a call that this rank has made with it, or
//   - it did not say that its calls had finished, and this rank's calls with it do not.
// Once the group has failed, for any reason, calls that still do not end are given up.

#ifndef SHOAL_BACKEND_CUDA_CALL_WATCHER_H_
#define SHOAL_BACKEND_CUDA_CALL_WATCHER_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "backend/cuda/call_comparison.h"
#include "base/deadline.h"
#include "collectives/group/call_record.h"
#include "collectives/group/group_context.h"

namespace shoal {

// Whoever has been given the calls. The watcher's thread asks it only after a fault.
class ForwardedQueue {
 public:
  enum class Progress : uint8_t {
    kFinished,
    kUnknown,        // They may have ended without its having heard.
    kLikelyRunning,  // The same, but their stream is busy too.
    kRunning,
  };
  using Probe = std::function<Progress()>;

  // For the calls made so far that need `peer`, or all of them. With `replays`, graphs may be
  // running more.
  virtual Probe ProbeCalls(std::optional<int> peer, bool replays) = 0;

  // The calls will never end, or have wrong outputs. `cause` has been printed. Called once at most.
  virtual void GiveUp(const absl::Status& cause) = 0;

 protected:
  ~ForwardedQueue() = default;
};

// Thread-safe. Never touched by a forked child.
class CallWatcher {
 public:
  // Spans the handing of some calls to NCCL. They are published by Succeeded, since NCCL's backend
  // may refuse them; or by the watcher, if that takes so long that it must be waiting for a peer.
  class Issue {
   public:
    // A message's signature has its peer, a rank of the group, in `root`. `calls` must outlive
    // this.
    Issue(CallWatcher& watcher, absl::Span<const Signature> calls, bool batched);
    Issue(const Issue&) = delete;
    Issue& operator=(const Issue&) = delete;
    ~Issue();

    // Runs a wait on the host that comes before the calls, and ends by itself if the group fails.
    // Meanwhile the calls are compared, but never given up.
    void WaitOnHost(absl::FunctionRef<void()> wait) {
      on_host_.store(true);
      wait();
      on_host_.store(false);
    }

    void Succeeded() { succeeded_ = true; }

   private:
    friend class CallWatcher;

    CallWatcher& watcher_;
    const absl::Span<const Signature> calls_;
    const bool batched_;
    bool succeeded_ = false;
    std::atomic<bool> on_host_{false};
    bool published_ = false;  // These two need the watcher's lock.
    int ticks_ = 0;
  };

  // `group` and `queue` must live until Close.
  static absl::StatusOr<std::shared_ptr<CallWatcher>> Start(GroupContext& group,
                                                            ForwardedQueue& queue);
  CallWatcher(const CallWatcher&) = delete;
  CallWatcher& operator=(const CallWatcher&) = delete;
  ~CallWatcher() { Close(/*finished=*/false); }

  // Fails every watched group of this process, which is about to end for `cause`. Their ranks then
  // report that, and not this process's death.
  static void FailAllGroups(const absl::Status& cause);

  // Closes them all, for a process that is exiting in good order.
  static void CloseAll();

  // From now on the order of this rank's calls says nothing, so none is compared. With `replays`,
  // that is because graphs may run calls unseen.
  void StopComparing(bool replays);

  // If the group has failed, waits until the calls have ended or have been given up. Aborting them
  // sooner would let the program go on with their outputs.
  void AwaitOutcome();

  // Stops watching, and tells the peers which calls this rank has made. With `finished` they have
  // all ended, so that the peers need not miss this rank. Only the first call counts.
  void Close(bool finished);

 private:
  // The calls of one kind: collectives, or the sends to or the receives from one peer.
  struct Lane {
    uint64_t count = 0;
    uint64_t hash = 0;
  };

  // Calls that may never end.
  struct Suspicion {
    ForwardedQueue::Probe probe;  // Null if there is none.
    Clock::time_point since;
    uint64_t published = 0;  // When the last probe was made.
  };

  struct Delay {
    ForwardedQueue::Progress progress;
    Duration length;
    bool blocked;  // A caller has not come back from NCCL.

    bool Overdue() const;
  };

  struct Peer {
    uint64_t position = 0;     // In its record, as far as that has been read.
    uint64_t collectives = 0;  // The calls that it has made with this rank, as far as is known.
    uint64_t sends = 0;
    uint64_t receives = 0;
    bool missed = false;  // Some of its calls were overwritten before they were read.
    bool compared = true;
    bool closed = false;
    bool finished = false;
    Suspicion suspicion;
  };

  CallWatcher(GroupContext& group, ForwardedQueue& queue);

  // These need the lock.
  void Publish(Issue& issue);
  Lane& LaneOf(const Signature& signature);

  // These are for the thread, and for Close after it.
  void Serve();
  bool Look(bool report);  // False when there is nothing more to watch.
  void WarnOfLag(Clock::time_point now);
  void Collect(FailureDetector& detector);
  void Take(int rank, const ForwardedCall& call);
  void Report(int peer, const ForwardedCall& call);
  void SendReports(FailureDetector& detector);
  bool NeverMade(int peer);
  // How long the calls have been seen not to end. Nothing if they have ended.
  std::optional<Delay> DelayOf(Suspicion& suspicion, std::optional<int> peer, bool replays);
  void SayClosing(bool finished);
  void GiveUp(const absl::Status& cause);

  GroupContext& group_;
  ForwardedQueue& queue_;

  std::once_flag closing_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool closed_ = false;
  bool watching_ = true;
  uint64_t calm_looks_ = 0;  // Those after a failure that found no call unfinished.
  std::vector<Issue*> issues_;
  Lane collectives_;
  std::vector<Lane> sends_;
  std::vector<Lane> receives_;
  uint64_t published_ = 0;
  bool compared_ = true;
  bool replays_ = false;

  CallComparison comparison_;
  std::vector<Peer> peers_;
  std::map<int, std::string> reports_;  // Unsent, by their destination.
  uint64_t warned_of_ = 0;              // A collective's number.
  Suspicion after_failure_;
  std::thread thread_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_CALL_WATCHER_H_
