#include "collectives/messages/progress_engine.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/thread.h"
#include "collectives/group/backoff.h"
#include "collectives/group/failure_detector.h"
#include "collectives/messages/network_channel.h"
#include "collectives/messages/shm_channel.h"

namespace shoal {
namespace {

// While transfers are pending but no thread waits for them, the checks for a dead peer thin out to
// this. Hundreds of groups may each have a receive posted for hours.
constexpr Duration kLongestCheckInterval = std::chrono::seconds(1);

absl::Status CancelledByDestroy() { return absl::AbortedError(DestroyedError().message()); }

}  // namespace

ProgressEngine::ProgressEngine(GroupContext& context, const std::shared_ptr<Network>& network,
                               const shm::Tuning& tuning)
    : context_(context),
      segment_(context.detector().segment()),
      event_(segment_.own_header().message_event),
      tuning_(tuning),
      spans_machines_(context.topology().machines() > 1) {
  const Topology& topology = context.topology();
  std::vector<std::unique_ptr<Channel>> channels;
  for (int rank = 0; rank < context.size(); ++rank) {
    channels.push_back(topology.IsNeighbour(rank)
                           ? MakeShmChannel(segment_, topology.IndexOf(rank), tuning_)
                           : MakeNetworkChannel(context, network, rank));
  }
  matcher_.emplace(context, std::move(channels));
  if (!spans_machines_) return;
  // A driver makes one more pass after it has counted itself out, so no packet is missed.
  context.detector().control().SetListener([this] {
    if (drivers_.load() == 0) event_.WakeAll();
  });
}

absl::Status ProgressEngine::Start(std::function<void()> on_failure) {
  SHOAL_ASSIGN_OR_RETURN(thread_,
                         StartThread("shoal-progress", [this, on_failure = std::move(on_failure)] {
                           // A thread of Shoal's own that lives as long as the rank is in the
                           // group.
                           const shm::GroupSegment::ExitNotice notice(segment_);
                           Serve(on_failure);
                         }));
  return absl::OkStatus();
}

void ProgressEngine::Close() {
  std::unique_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  matcher_->EndAll(segment_.failed() ? context_.failure() : CancelledByDestroy());
  lock.unlock();
  if (spans_machines_) context_.detector().control().SetListener(nullptr);
  event_.WakeAll();
  if (thread_.joinable()) thread_.join();
  while (drivers_.load() > 0) std::this_thread::yield();  // Their transfers have ended.
  lock.lock();
  matcher_.reset();
}

bool ProgressEngine::Post(const std::shared_ptr<Transfer>& transfer) {
  const std::lock_guard lock(mutex_);
  if (closed_) return false;
  matcher_->Post(transfer);
  shm::Backoff::NoteCpu(segment_);
  // A receive of an eager message holds nobody up, and is usually waited for at once. Its message
  // would then wake the thread for nothing, so that finds it at its next tick instead.
  HandOver(!transfer->done() && matcher_->NeedsAnswer(*transfer));
  return true;
}

bool ProgressEngine::TrySend(const Buffer& buffer, int destination, int64_t tag) {
  const std::lock_guard lock(mutex_);
  if (closed_ || !matcher_->TrySend(buffer, destination, tag)) return false;
  HandOver(/*urgent=*/false);
  return true;
}

// Leaves what is pending to the thread: at a peer's next move if `urgent`, else at its next tick.
void ProgressEngine::HandOver(bool urgent) {
  if (!matcher_->busy()) return;
  if (urgent && drivers_.load(std::memory_order_relaxed) == 0) {
    event_.PrepareWait();
    matcher_->Progress();  // Whatever a peer does after this pass notifies the event.
    if (!matcher_->busy()) return event_.Disarm();
  }
  active_ = true;
  if (std::exchange(dormant_, false)) event_.WakeAll();
}

// Until `finished()`, or `limit`, or until nothing has moved for a while. Returns for how long
// nothing moved.
template <typename Finished>
Duration ProgressEngine::Poll(std::unique_lock<std::mutex>& lock, const Transfer* awaited,
                              Duration limit, Finished finished) {
  const int peer = awaited != nullptr ? awaited->peer : kAnySource;
  const Topology& topology = context_.topology();
  const bool local = peer != kAnySource && topology.IsNeighbour(peer);
  // What comes over the network needs a core for the thread that reads it.
  const bool yields = segment_.oversubscribed() || (spans_machines_ && !local);
  shm::Backoff backoff(segment_, yields);
  std::optional<Deadline> deadline;
  Duration idle = {};
  bool asked = awaited == nullptr;
  drivers_.store(drivers_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  event_.Disarm();
  for (int polls = 1; !closed_; ++polls) {
    const bool moved = matcher_->Progress();
    if (finished()) break;
    const bool unlocks = moved || backoff.may_yield();
    if (unlocks) lock.unlock();
    if (moved) {
      idle += backoff.waited();
      backoff.Reset();
    }
    bool patient = moved || backoff.Pause(local ? topology.IndexOf(peer) : -1);
    // The clock is too slow to read at every poll, or while an answer is due at any moment.
    if (unlocks && polls % 16 == 0) {
      if (!deadline) deadline = Deadline::After(limit);
      patient &= !deadline->Expired();
    }
    if (unlocks) lock.lock();
    if (!patient) break;
    if (!asked && backoff.in_overtime() && !closed_) {
      AskForRoom(*awaited);
      asked = true;
    }
  }
  const int others = drivers_.load(std::memory_order_relaxed) - 1;
  if (spans_machines_) {
    drivers_.store(others);
    if (!closed_) matcher_->Progress();
  } else {
    drivers_.store(others, std::memory_order_release);
  }
  return idle + backoff.waited();
}

void ProgressEngine::AskForRoom(const Transfer& stalled) {
  if (stalled.done()) return;
  matcher_->NoteStalled(stalled);
  matcher_->Progress();
  matcher_->WakeReaders();
}

void ProgressEngine::Drive(const Transfer& transfer, Duration limit) {
  std::unique_lock lock(mutex_);
  if (closed_ || transfer.done()) return;
  matcher_->NoteAwaited(transfer);
  if (limit > Duration::zero()) {
    // Bounded, so that the caller gets to look for Ctrl-C during a transfer of many gigabytes.
    const Duration idle = Poll(lock, &transfer, std::min(limit, 10 * kWatchInterval),
                               [&] { return transfer.done(); });
    if (closed_) return;
    if (idle > Duration::zero()) context_.record().AddMessageWait(transfer.peer, idle);
  }
  if (!transfer.done()) {
    AskForRoom(transfer);
    CheckIfDue();
  }
  HandOver(/*urgent=*/true);
}

Signature ProgressEngine::BeginSleep(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  const Signature message =
      SignatureOfMessage(transfer.operation, transfer.buffer, transfer.peer, transfer.tag);
  if (closed_ || transfer.done()) return message;
  if (transfer.entry == nullptr) transfer.entry = context_.record().ListMessage(message);
  if (transfer.entry != nullptr) context_.record().NoteSleep(*transfer.entry);
  return message;
}

void ProgressEngine::EndSleep(const Transfer& transfer, Duration slept) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  context_.record().AddMessageWait(transfer.peer, slept);
  if (!transfer.done() && transfer.entry != nullptr) transfer.entry->awaited = 0;
}

void ProgressEngine::CheckIfDue() {
  if (!matcher_->busy() || !next_check_.Expired()) return;
  first_timeout_ = matcher_->Check();
  next_check_ = Deadline::After(kWatchInterval / 2);  // So that no tick just misses it.
}

std::vector<std::shared_ptr<Transfer>> ProgressEngine::PrepareToLeave(bool soon) {
  const std::lock_guard lock(mutex_);
  if (closed_) return {};
  if (soon) matcher_->NoteLeavingSoon();
  matcher_->EndUnmatchedReceives(CancelledByDestroy());
  return matcher_->PendingTransfers();
}

void ProgressEngine::Serve(const std::function<void()>& on_failure) {
  std::unique_lock lock(mutex_);
  Duration interval = kWatchInterval;
  bool reported = false;
  while (!closed_) {
    const bool in_charge = matcher_->busy() && drivers_.load() == 0;
    const uint32_t key = in_charge ? event_.PrepareWait() : event_.Peek();
    if (segment_.failed() && !std::exchange(reported, true)) {
      matcher_->Progress();
      lock.unlock();
      on_failure();
      lock.lock();
      continue;
    }
    CheckIfDue();
    if (drivers_.load() == 0 && matcher_->Progress()) {
      Poll(lock, nullptr, kWatchInterval, [&] { return !matcher_->busy() || drivers_.load() > 1; });
      interval = kWatchInterval;
      lock.unlock();  // For a caller, as the next pass may move something again.
      lock.lock();
      continue;
    }
    if (drivers_.load() == 0) matcher_->WakeReaders();

    // Ticking for one more interval spares a steady stream of posts from waking this thread.
    interval = std::exchange(active_, false) ? kWatchInterval
                                             : std::min(2 * interval, kLongestCheckInterval);
    dormant_ = interval > kWatchInterval;
    const Duration limit = dormant_ && !matcher_->busy()
                               ? kForever
                               : std::clamp(first_timeout_.Remaining(), kWatchInterval, interval);
    lock.unlock();
    event_.Wait(key, limit);
    lock.lock();
    dormant_ = false;
  }
}

}  // namespace shoal
