#include "backend/cuda/call_watcher.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backend/cuda/call_signer.h"
#include "base/failure.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/thread.h"
#include "base/wire.h"
#include "collectives/group/failure_detector.h"
#include "collectives/group/long_wait.h"

namespace shoal {
namespace {

// The record then holds all calls of a rank that makes 50,000 a second.
constexpr Duration kTick = std::chrono::milliseconds(20);

// Rank 0 gets a report from every rank of another machine, so those are sent less often.
constexpr int kTicksBetweenReports = 5;

// A call that NCCL has not taken by then is waiting for a peer to connect.
constexpr int kTicksUntilBlocked = 5;

// A peer may finish a call and die a moment before this rank's GPU has finished it too.
constexpr Duration kBriefGrace = std::chrono::milliseconds(400);

// Torch's newer NCCL backend looks for calls that have ended once a second.
constexpr Duration kLikelyGrace = std::chrono::milliseconds(1300);
constexpr Duration kLongGrace = std::chrono::milliseconds(2500);

struct Watchers {
  static std::vector<std::shared_ptr<CallWatcher>> All() {
    auto& self = PerProcess<Watchers>();
    const std::lock_guard lock(self.mutex);
    std::vector<std::shared_ptr<CallWatcher>> all;
    for (const std::weak_ptr<CallWatcher>& entry : self.entries) {
      if (std::shared_ptr<CallWatcher> watcher = entry.lock()) all.push_back(std::move(watcher));
    }
    return all;
  }

  std::mutex mutex;
  std::vector<std::weak_ptr<CallWatcher>> entries;
};

}  // namespace

CallWatcher::Issue::Issue(CallWatcher& watcher, absl::Span<const Signature> calls, bool batched)
    : watcher_(watcher), calls_(calls), batched_(batched) {
  const std::lock_guard lock(watcher_.mutex_);
  watcher_.issues_.push_back(this);
}

CallWatcher::Issue::~Issue() {
  const std::lock_guard lock(watcher_.mutex_);
  std::erase(watcher_.issues_, this);
  if (succeeded_) watcher_.Publish(*this);
  if (published_ && !succeeded_) watcher_.compared_ = false;  // NCCL may never have had them.
}

CallWatcher::CallWatcher(GroupContext& group, ForwardedQueue& queue)
    : group_(group),
      queue_(queue),
      sends_(group.size()),
      receives_(group.size()),
      comparison_(group.names(), group.rank()),
      peers_(group.size()) {}

absl::StatusOr<std::shared_ptr<CallWatcher>> CallWatcher::Start(GroupContext& group,
                                                                ForwardedQueue& queue) {
  SHOAL_RETURN_IF_ERROR(group.record().OpenForwarded());
  std::shared_ptr<CallWatcher> self(new CallWatcher(group, queue));
  SHOAL_ASSIGN_OR_RETURN(self->thread_,
                         StartThread("shoal-watcher", [raw = self.get()] { raw->Serve(); }));
  auto& watchers = PerProcess<Watchers>();
  const std::lock_guard lock(watchers.mutex);
  std::erase_if(watchers.entries, [](const auto& other) { return other.expired(); });
  watchers.entries.push_back(self);
  return self;
}

void CallWatcher::FailAllGroups(const absl::Status& cause) {
  for (const std::shared_ptr<CallWatcher>& watcher : Watchers::All()) {
    const std::lock_guard lock(watcher->mutex_);
    if (!watcher->closed_) watcher->group_.Fail(cause).IgnoreError();
  }
}

void CallWatcher::CloseAll() {
  for (const std::shared_ptr<CallWatcher>& watcher : Watchers::All()) {
    watcher->Close(/*finished=*/false);
  }
}

void CallWatcher::StopComparing(bool replays) {
  const std::lock_guard lock(mutex_);
  compared_ = false;
  replays_ |= replays;
}

void CallWatcher::AwaitOutcome() {
  if (group_.failure().ok()) return;
  std::unique_lock lock(mutex_);
  const uint64_t enough = calm_looks_ + 2;  // One may have begun before the last call.
  changed_.wait(lock, [&] { return !watching_ || calm_looks_ >= enough; });
}

void CallWatcher::Close(bool finished) {
  std::call_once(closing_, [&] {
    std::unique_lock lock(mutex_);
    closed_ = true;
    lock.unlock();
    changed_.notify_all();
    if (thread_.joinable()) thread_.join();
    const std::shared_ptr<FailureDetector> detector = group_.DetectorIfEntered();
    if (detector == nullptr || !group_.failure().ok()) return;
    // NCCL can finish calls that do not match, and they may have been the last.
    Collect(*detector);
    if (const absl::Status verdict = comparison_.Verdict(Clock::time_point::max()); !verdict.ok()) {
      return GiveUp(group_.Fail(verdict));
    }
    SayClosing(finished);
    SendReports(*detector);
  });
}

CallWatcher::Lane& CallWatcher::LaneOf(const Signature& signature) {
  if (!IsMessage(signature.operation)) return collectives_;
  return (signature.operation == Operation::kSend ? sends_ : receives_)[signature.root];
}

void CallWatcher::Publish(Issue& issue) {
  if (std::exchange(issue.published_, true) || closed_) return;
  const uint8_t flags = (issue.batched_ ? kBatched : 0) | (compared_ ? 0 : kUncompared);
  for (const Signature& signature : issue.calls_) {
    Lane& lane = LaneOf(signature);
    lane.hash = MixBits(lane.hash + 1) + DigestOf(signature);
    group_.record().AppendForwarded(
        {.signature = signature, .number = ++lane.count, .hash = lane.hash, .flags = flags});
  }
  ++published_;
}

void CallWatcher::Serve() {
  std::unique_lock lock(mutex_);
  for (uint64_t tick = 1; !changed_.wait_for(lock, kTick, [this] { return closed_; }); ++tick) {
    for (Issue* issue : issues_) {
      if (!issue->published_ && ++issue->ticks_ > kTicksUntilBlocked) Publish(*issue);
    }
    lock.unlock();
    const bool more = Look(/*report=*/tick % kTicksBetweenReports == 0);
    lock.lock();
    if (!more) break;
  }
  watching_ = false;
  changed_.notify_all();
}

bool CallWatcher::Look(bool report) {
  using enum ForwardedQueue::Progress;
  std::shared_ptr<FailureDetector> detector = group_.DetectorIfEntered();
  if (detector == nullptr) return false;
  // Presence first: all that a rank has published, its failure too, shows once it has gone.
  std::vector<std::pair<int, Presence>> gone;
  for (int peer = 0; peer < group_.size(); ++peer) {
    const Presence presence = peer == group_.rank() ? Presence::kHere : detector->PresenceOf(peer);
    if (presence != Presence::kHere) gone.emplace_back(peer, presence);
  }
  Collect(*detector);
  if (report) SendReports(*detector);
  detector.reset();
  // A launcher ends the others when one rank dies, so those that left are the less likely cause.
  std::ranges::sort(gone, {},
                    [](const auto& g) { return std::pair(g.second != Presence::kDead, g.first); });

  const Clock::time_point now = Clock::now();
  const bool replays = (std::lock_guard(mutex_), replays_);
  if (const absl::Status verdict = comparison_.Verdict(now); !verdict.ok()) {
    group_.Fail(verdict).IgnoreError();
  }
  for (const auto& [peer, presence] : gone) {
    if (!group_.failure().ok()) break;
    const bool may_replay = replays && presence == Presence::kDead;
    if (may_replay) {
      SayOnce(absl::StrCat(group_.names()[peer],
                           " has died, so a CUDA graph that needs it would never end"));
    }
    if (NeverMade(peer)) {
      group_.Fail(group_.CheckPresence(peer)).IgnoreError();
      break;
    }
    if (peers_[peer].finished) continue;
    std::optional<Delay> delay = DelayOf(peers_[peer].suspicion, peer, may_replay);
    if (!delay) continue;
    // Exiting with the group still open is the usual end of a job, and seldom a fault.
    if (presence == Presence::kLeft) delay->progress = kUnknown;
    if (delay->Overdue()) {
      GiveUp(group_.Fail(group_.CheckPresence(peer)));
      return false;
    }
    if (delay->progress == kLikelyRunning && delay->length > kBriefGrace) {
      SayOnce(
          absl::StrCat(group_.names()[peer], " has died, and a GPU seems to be waiting for it"));
    }
  }

  const absl::Status failure = group_.failure();
  if (failure.ok()) {
    if (report) WarnOfLag(now);
    return true;
  }
  const std::optional<Failure> cause = Failure::Of(failure);
  if (!cause) return false;  // This rank has left.
  const bool garbage = cause->kind == Failure::Kind::kDisagreement && absl::IsDataLoss(failure);
  std::optional<Delay> delay =
      garbage ? std::nullopt : DelayOf(after_failure_, std::nullopt, replays);
  if (delay && delay->progress == kLikelyRunning &&
      std::ranges::any_of(gone, [&](const auto& g) { return NeverMade(g.first); })) {
    delay->progress = kRunning;
  }
  if (garbage || (delay && delay->Overdue())) {
    GiveUp(failure);
    return false;
  }
  if (delay) {
    SayOnce(failure.message());  // At once, as a launcher may not let this process live to the end.
  } else {
    const std::lock_guard lock(mutex_);
    ++calm_looks_;
    changed_.notify_all();
  }
  return true;
}

void CallWatcher::WarnOfLag(Clock::time_point now) {
  const std::optional<CallComparison::Lag> lag = comparison_.FindLag();
  if (!lag) return;
  const Duration waited = now - lag->since;
  if (lag->number != warned_of_ && WarnOfWait(group_, lag->call, lag->behind, waited)) {
    warned_of_ = lag->number;
  }
  // NCCL's own timeout names nobody.
  if (const Duration timeout = group_.timeout(); waited >= timeout - timeout / 10) {
    SayOnce(absl::StrCat(lag->call, ", is waiting for ", group_.names().List(lag->behind),
                         ", and the timeout is ", FormatDuration(timeout)));
  }
}

void CallWatcher::Collect(FailureDetector& detector) {
  const CallRecord& record = group_.record();
  for (const int rank : group_.topology().neighbours()) {
    Peer& peer = peers_[rank];
    for (const uint64_t count = record.ForwardedCount(rank); peer.position < count;) {
      const std::optional<ForwardedCall> call = record.ReadForwarded(rank, ++peer.position);
      peer.missed |= !call;
      if (call) Take(rank, *call);
    }
  }
  if (group_.topology().others().empty()) return;
  for (const auto& [rank, report] : detector.control().TakeReports()) {
    ForwardedCall call;
    for (absl::string_view rest = report;
         DecodePrefix(rest, call.signature, call.number, call.hash, call.flags);) {
      Take(rank, call);
    }
  }
}

void CallWatcher::Take(int rank, const ForwardedCall& call) {
  const Signature& signature = call.signature;
  if (static_cast<int>(signature.operation) >= kOperationCount ||
      static_cast<int>(signature.dtype) >= kDTypeCount) {
    return;
  }
  Peer& peer = peers_[rank];
  peer.compared &= (call.flags & kUncompared) == 0;
  if (!IsMessage(signature.operation)) {
    peer.collectives = call.number;
    peer.closed = (call.flags & kClosing) != 0;
    peer.finished = (call.flags & kEnded) != 0;
  } else if (signature.root == group_.rank()) {
    (signature.operation == Operation::kSend ? peer.sends : peer.receives) = call.number;
  }
  if ((call.flags & kClosing) != 0) return;
  const int comparer = CallComparison::ComparerOf(rank, signature);
  if (comparer == group_.rank()) {
    comparison_.Add(rank, call, Clock::now());
  } else if (rank == group_.rank() && !group_.topology().IsNeighbour(comparer)) {
    Report(comparer, call);
  }
}

void CallWatcher::Report(int peer, const ForwardedCall& call) {
  reports_[peer] += Encode(call.signature, call.number, call.hash, call.flags);
}

void CallWatcher::SendReports(FailureDetector& detector) {
  for (const auto& [peer, report] : std::exchange(reports_, {})) {
    detector.control().SendReport(peer, report);
  }
}

bool CallWatcher::NeverMade(int peer) {
  const Peer& other = peers_[peer];
  const bool all_known = other.closed || (group_.topology().IsNeighbour(peer) && !other.missed);
  const std::lock_guard lock(mutex_);
  return all_known && other.compared && compared_ &&
         (other.collectives < collectives_.count || other.sends < receives_[peer].count ||
          other.receives < sends_[peer].count);
}

bool CallWatcher::Delay::Overdue() const {
  using enum ForwardedQueue::Progress;
  if (blocked || progress == kRunning) return length > kBriefGrace;
  return length > (progress == kLikelyRunning ? kLikelyGrace : kLongGrace);
}

std::optional<CallWatcher::Delay> CallWatcher::DelayOf(Suspicion& suspicion,
                                                       std::optional<int> peer, bool replays) {
  const auto needs_peer = [&](const Signature& call) {
    // The host's own wait for the IPC kernel's peers ends by itself.
    if ((call.flags & CallSigner::kOnIpcKernel) != 0) return false;
    return !peer || !IsMessage(call.operation) || call.root == *peer;
  };
  std::unique_lock lock(mutex_);
  const uint64_t published = published_;
  const bool blocked = std::ranges::any_of(issues_, [&](const Issue* issue) {
    return issue->published_ && !issue->on_host_.load() &&
           std::ranges::any_of(issue->calls_, needs_peer);
  });
  const bool issuing = !issues_.empty();
  lock.unlock();

  if (suspicion.probe == nullptr) {
    if (suspicion.published == published && !replays && !blocked) return std::nullopt;
    // A call that is being issued may not be known to the queue yet, so it will be asked again.
    suspicion = {queue_.ProbeCalls(peer, replays), Clock::now(), issuing ? 0 : published};
  }
  using enum ForwardedQueue::Progress;
  const ForwardedQueue::Progress progress = blocked ? kRunning : suspicion.probe();
  if (progress != kFinished) return Delay{progress, Clock::now() - suspicion.since, blocked};
  suspicion.probe = nullptr;
  return std::nullopt;
}

// The count of collectives comes last, and tells a peer that it has all the others.
void CallWatcher::SayClosing(bool finished) {
  const std::lock_guard lock(mutex_);
  const auto closing = [&](Operation operation, int peer) {
    ForwardedCall call = {.signature = {.operation = operation, .root = peer}};
    call.number = LaneOf(call.signature).count;
    call.flags = kClosing | (finished ? kEnded : 0) | (compared_ ? 0 : kUncompared);
    return call;
  };
  for (int peer = 0; peer < group_.size(); ++peer) {
    const bool near = group_.topology().IsNeighbour(peer);
    for (const Operation operation : {Operation::kSend, Operation::kReceive}) {
      const ForwardedCall call = closing(operation, peer);
      if (call.number > 0) near ? group_.record().AppendForwarded(call) : Report(peer, call);
    }
    if (!near) Report(peer, closing(Operation::kBarrier, 0));
  }
  group_.record().AppendForwarded(closing(Operation::kBarrier, 0));
}

void CallWatcher::GiveUp(const absl::Status& cause) {
  if (!Failure::Of(cause)) return;  // This rank has left meanwhile.
  SayOnce(cause.message());
  queue_.GiveUp(cause);
}

}  // namespace shoal
