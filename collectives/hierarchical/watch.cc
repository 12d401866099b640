#include "collectives/hierarchical/watch.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/thread.h"
#include "collectives/hierarchical/scratch.h"

namespace shoal::hierarchical {
namespace {

constexpr Duration kTick = 2 * kWatchInterval;

// How long what a rank sent before it went may take to arrive. Counted in ticks, which stand still
// while this process is stopped or starved.
constexpr int kGraceTicks = std::chrono::milliseconds(600) / kTick;
constexpr int kGraceLooks = kGraceTicks / 2;  // A sleeper is woken at every second tick.

}  // namespace

Watch::Watch(int rank, RankNames names, Communicator* local, Network* mesh)
    : rank_(rank), names_(std::move(names)), local_(local), mesh_(mesh), peers_(names_.size()) {
  for (int peer = 0; peer < names_.size(); ++peer) {
    if (peer == rank_) continue;
    peers_[peer].letterbox.Open(*mesh_, peer, Tag::kFarewell, BytesOf(peers_[peer].farewell));
  }
}

absl::Status Watch::Start(std::function<void()> chore) {
  SHOAL_ASSIGN_OR_RETURN(
      thread_, StartThread("shoal-watch", [this, chore = std::move(chore)] { Serve(chore); }));
  return absl::OkStatus();
}

void Watch::Leave() {
  failure().IgnoreError();  // Passes on what this machine knows.
  {
    const std::lock_guard lock(failure_mutex_);
    SayFarewell(absl::OkStatus());
  }
  if (!thread_.joinable()) return;
  // The receives were posted long ago, so only a jammed connection makes this wait.
  const Deadline deadline = Deadline::After(kGraceTicks * kTick);
  for (Peer& peer : peers_) {
    while (peer.presence.load() == Presence::kHere && !deadline.Expired()) {
      if (Nap(peer.own_farewell)) break;
    }
  }
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

absl::Status Watch::Fail(const absl::Status& cause) {
  const std::lock_guard lock(failure_mutex_);
  if (failed_.load()) return failure_;
  if (local_ != nullptr) local_->Abort(cause);
  failure_ = local_ != nullptr ? local_->failure() : cause;
  // Before anyone here can learn of the failure, and end the process for it.
  SayFarewell(failure_);
  failed_.store(true);
  Rouse();
  return failure_;
}

absl::Status Watch::failure() {
  if (failed_.load()) return failure_;
  const absl::Status local = local_ != nullptr ? local_->failure() : absl::OkStatus();
  return local.ok() ? local : Fail(local);
}

void Watch::SayFarewell(const absl::Status& cause) {
  if (farewell_.last != 0) return;
  farewell_.calls = calls_.load();
  farewell_.code = static_cast<uint32_t>(cause.code());
  farewell_.length = cause.message().copy(farewell_.text.data(), farewell_.text.size());
  farewell_.last = 1;
  for (int peer = 0; peer < names_.size(); ++peer) {
    if (peer == rank_) continue;
    peers_[peer].own_farewell = Parcel::Send(*mesh_, peer, Tag::kFarewell, BytesOf(farewell_));
  }
}

absl::Status Watch::AbsenceError(int rank) const {
  // A launcher that sees one rank die kills the rest, and the one waited for may be of those.
  std::vector<int> dead;
  for (int peer = 0; peer < names_.size(); ++peer) {
    if (PresenceOf(peer) == Presence::kDead) dead.push_back(peer);
  }
  return absl::UnavailableError(
      absl::StrCat(PresenceOf(rank) == Presence::kLeft
                       ? names_[rank] + " has exited or destroyed the group"
                       : names_.List(dead) + (dead.size() == 1 ? " has died" : " have died"),
                   " while others still need it. Look for the cause in its output"));
}

absl::Status Watch::Await(Parcel& parcel, int rank, absl::FunctionRef<absl::Status()> look) {
  for (int looks_since_death = 0; !Nap(parcel);) {
    SHOAL_RETURN_IF_ERROR(failure());
    // Gloo does not report a connection that closes in the middle of a message.
    if (PresenceOf(rank) == Presence::kDead && ++looks_since_death > kGraceLooks) {
      return Fail(AbsenceError(rank));
    }
    if (const absl::Status status = look(); !status.ok()) return Fail(status);
  }
  return parcel.status().ok() ? absl::OkStatus() : Blame(rank, parcel.status());
}

absl::Status Watch::Blame(int rank, const absl::Status& broken) {
  for (int tick = 0; tick < 2 * kGraceTicks; ++tick) {
    const bool gone = PresenceOf(rank) != Presence::kHere;
    SHOAL_RETURN_IF_ERROR(failure());
    if (gone) return Fail(AbsenceError(rank));
    std::this_thread::sleep_for(kTick);
  }
  return Fail(
      Annotate(absl::StrCat(names_[rank_], " has lost its connection to ", names_[rank]), broken));
}

bool Watch::Sleep(Parcel& parcel, bool light) {
  if (parcel.ended()) return true;
  Sleeper sleeper = {&parcel, light};
  {
    const std::lock_guard lock(mutex_);
    sleepers_.push_back(&sleeper);
  }
  const bool ended = parcel.Wait();
  const std::lock_guard lock(mutex_);
  std::erase(sleepers_, &sleeper);
  return ended;
}

void Watch::Rouse() {
  const std::lock_guard lock(mutex_);
  roused_ = true;
  for (const Sleeper* sleeper : sleepers_) sleeper->parcel->Wake();
}

void Watch::Retire(std::unique_ptr<Network> network) {
  const std::lock_guard lock(mutex_);
  if (network != nullptr) retired_ = std::move(network);
}

void Watch::Serve(const std::function<void()>& chore) {
  std::unique_lock lock(mutex_);
  while (!stop_.wait_for(lock, kTick, [this] { return stopping_; })) {
    for (Sleeper* sleeper : sleepers_) {
      if (std::exchange(sleeper->seen, true) && (sleeper->light || roused_)) {
        sleeper->parcel->Wake();
      }
    }
    std::unique_ptr<Network> retired = std::move(retired_);
    lock.unlock();
    ReadFarewells();
    if (failure().ok()) CheckRollCall();
    chore();
    retired.reset();
    lock.lock();
  }
}

void Watch::ReadFarewells() {
  // Absences are published last, so that any failure that explains one is known by then.
  std::vector<std::pair<int, Presence>> absences;
  for (int rank = 0; rank < names_.size(); ++rank) {
    if (rank == rank_ || PresenceOf(rank) != Presence::kHere) continue;
    const Letterbox::State state = peers_[rank].letterbox.Look();
    if (state == Letterbox::State::kEmpty) continue;
    const bool said = state == Letterbox::State::kFull;
    absences.emplace_back(rank, said ? Presence::kLeft : Presence::kDead);
    const Farewell& farewell = peers_[rank].farewell;
    if (!said || farewell.code == 0) continue;
    const size_t length = std::min<size_t>(farewell.length, farewell.text.size());
    Fail({static_cast<absl::StatusCode>(farewell.code), {farewell.text.data(), length}})
        .IgnoreError();
  }
  for (const auto& [rank, presence] : absences) peers_[rank].presence.store(presence);
}

void Watch::CheckRollCall() {
  const uint64_t call = roll_call_.load();
  if (std::exchange(stuck_call_, call) != call) stuck_ticks_ = 0;
  if (call == 0) return;
  int dead = -1;
  for (int rank = 0; rank < names_.size(); ++rank) {
    const Presence presence = PresenceOf(rank);
    if (presence == Presence::kDead) dead = rank;
    if (presence == Presence::kLeft && peers_[rank].farewell.calls < call) {
      return Fail(AbsenceError(rank)).IgnoreError();
    }
  }
  // A rank may have finished this call before it died, but then the roll call is about to end.
  if (dead >= 0 && !AnyInInterruptCheck() && ++stuck_ticks_ > kGraceTicks)
    Fail(AbsenceError(dead)).IgnoreError();
}

}  // namespace shoal::hierarchical
