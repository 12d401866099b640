#include "collectives/hierarchical/links.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/group/failure_detector.h"
#include "collectives/group/long_wait.h"
#include "collectives/hierarchical/scratch.h"
#include "collectives/shm/shm_communicator.h"

namespace shoal::hierarchical {
namespace {

// Time for a timeout on another machine to be heard of.
constexpr Duration kMargin = std::chrono::milliseconds(250);

constexpr Duration Plus(Duration a, Duration b) { return a + std::min(b, kForever - a); }

}  // namespace

bool Links::Grace::Spent() {
  const Clock::time_point now = Clock::now();
  spent_ +=
      std::min<Duration>(now - std::exchange(last_check_, now).value_or(now), 10 * kWatchInterval);
  return spent_ >= std::chrono::milliseconds(600);
}

Links::Links(GroupContext& context, std::shared_ptr<Network> network, const shm::Tuning& tuning)
    : context_(context),
      topology_(context.topology()),
      local_(MakeShmCommunicator(context, tuning,
                                 [this] { return CheckAllIfNeeded(/*neighbours_too=*/false); })),
      network_(std::move(network)) {}

absl::Status Links::Locally(const Collective& collective, bool awaited) {
  // A leader waits on the network twice, at most, between two of these.
  const Duration timeout = awaited ? Plus(Plus(timeout_, timeout_), 6 * kMargin) : timeout_;
  const int size = static_cast<int>(topology_.neighbours().size());
  const Call call(collective, topology_.IndexOf(topology_.rank()), size, timeout);
  if (size == 1 && !call.traits().reduces) {
    Copy(call.InputFor(0), call.OutputFrom(0).data());
    return absl::OkStatus();
  }
  const absl::Status status = local_->Run(call).status();
  return status.ok() ? status : context_.Fail(status);
}

absl::Status Links::Await(std::vector<Request>& requests, bool machines,
                          absl::FunctionRef<int(int)> held_up_by) {
  const Deadline deadline = Deadline::After(Plus(timeout_, kMargin));
  LongWait wait(context_);
  const Clock::time_point began = Clock::now();
  Clock::time_point ended = began;
  // Gloo can't say which request ended last. It is the last one that outlasted a call of Wait, and
  // among shorter waits it is taken to be the longest.
  int last = -1;
  Duration longest = {};
  FailureDetector& detector = context_.detector();
  for (Request& request : requests) {
    const int peer = request.peer();
    const absl::Span<const int> late =
        machines ? topology_.ranks(topology_.MachineOf(peer)) : absl::MakeConstSpan(&peer, 1);
    for (Grace grace; !detector.control().Wait(request);) {
      SHOAL_RETURN_IF_ERROR(context_.failure());
      if (const absl::Status status = CheckInterrupt(); !status.ok())
        return context_.FailHere(status);
      // Gloo may never notice: a child of that rank can hold its connections open.
      if (detector.PresenceOf(peer) == Presence::kDead && grace.Spent()) {
        return context_.Fail(context_.CheckPresence(peer));
      }
      if (const absl::Status status = CheckAllIfNeeded(/*neighbours_too=*/true); !status.ok()) {
        return context_.Fail(status);
      }
      if (deadline.Expired()) return context_.FailForSilence(peer, timeout_);
      last = peer;
      longest = kForever;
      // Each machine begins with the next one, so only the one before a late machine warns.
      wait.NoteLateRanks({late.begin(), late.end()}, &request == requests.data(), machines);
    }
    if (!request.status().ok()) return context_.FailForLostConnection(peer, request.status());
    const Clock::time_point before = std::exchange(ended, Clock::now());
    if (ended - before > longest) {
      last = peer;
      longest = ended - before;
    }
  }
  if (last >= 0) context_.record().AddCollectiveWait(held_up_by(last), ended - began);
  requests.clear();
  return absl::OkStatus();
}

absl::Status Links::CheckAllIfNeeded(bool neighbours_too) {
  const FailureDetector& detector = context_.detector();
  std::optional<int> dead;
  for (int rank = 0; needs_all_ && rank < topology_.size(); ++rank) {
    if (!neighbours_too && topology_.IsNeighbour(rank)) continue;
    const Presence presence = detector.PresenceOf(rank);
    if (presence == Presence::kDead) dead = rank;
    if (presence == Presence::kLeft && detector.CallsOf(rank) < context_.calls()) {
      return context_.CheckPresence(rank);
    }
  }
  // A rank may have finished this call before it died, but then this part is about to end.
  return dead && needs_all_->Spent() ? context_.CheckPresence(*dead) : absl::OkStatus();
}

}  // namespace shoal::hierarchical
