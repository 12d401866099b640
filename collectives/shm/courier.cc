#include "collectives/shm/courier.h"

#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/thread.h"
#include "collectives/shm/backoff.h"

namespace shoal::shm {
namespace {

absl::Status DestroyedError() { return absl::AbortedError("the group was destroyed"); }

}  // namespace

Courier::Courier(Arena& arena)
    : arena_(arena), bell_(arena.header(arena.rank()).mail_bell), mailroom_(arena) {}

Courier::~Courier() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    mailroom_.EndAll(arena_.failed() ? arena_.failure() : DestroyedError());
  }
  bell_.Wake();
  if (thread_.joinable()) thread_.join();
}

absl::Status Courier::Start() {
  SHOAL_ASSIGN_OR_RETURN(thread_, StartThread("shoal-courier", [this] { Serve(); }));
  return absl::OkStatus();
}

void Courier::Post(std::shared_ptr<Transfer> transfer) {
  const std::lock_guard lock(mutex_);
  Backoff::NoteCpu(arena_);
  // A receive whose message fits the ring holds nobody up, and is usually waited for at once. Its
  // message would then wake the thread for nothing, so that finds it at its next look instead.
  const bool urgent = transfer->operation == Operation::kSend ||
                      transfer->buffer.bytes() > arena_.layout().ring_bytes() / 2;
  mailroom_.Post(transfer);
  mailroom_.Progress();
  HandOver(urgent && !transfer->done());
}

void Courier::HandOver(bool urgent) {
  if (!mailroom_.pending()) return;
  if (urgent && drivers_ == 0) {
    bell_.Arm();
    mailroom_.Progress();  // Whatever a peer does after this pass rings the bell.
    if (!mailroom_.pending()) return bell_.Disarm();
  }
  posted_ = true;
  if (std::exchange(dormant_, false)) bell_.Wake();
}

template <typename Finished>
void Courier::Poll(std::unique_lock<std::mutex>& lock, int peer, Finished finished) {
  ++drivers_;
  bell_.Disarm();
  Backoff backoff(arena_);
  for (bool patient = true; patient && !finished();) {
    const bool moved = mailroom_.Progress();
    lock.unlock();
    if (moved) {
      backoff.Reset();
    } else {
      patient = backoff.Pause(peer);
    }
    lock.lock();
  }
  --drivers_;
}

void Courier::Drive(const Transfer& transfer, Deadline deadline) {
  std::unique_lock lock(mutex_);
  // Bounded, so that the caller gets to look for Ctrl-C during a transfer of many gigabytes.
  deadline = std::min(deadline, Deadline::After(10 * kWatchInterval));
  Poll(lock, transfer.peer, [&] { return transfer.done() || deadline.Expired(); });
  if (!transfer.done()) mailroom_.Unblock();
  HandOver(/*urgent=*/true);
}

absl::Status Courier::FinishTransfers(Duration timeout, Deadline deadline) {
  std::vector<std::shared_ptr<Transfer>> pending;
  {
    const std::lock_guard lock(mutex_);
    mailroom_.Progress();
    mailroom_.EndReceives(DestroyedError());
    pending = mailroom_.PendingTransfers();
  }
  for (const auto& transfer : pending) {
    transfer->Expect(timeout);
    SHOAL_RETURN_IF_ERROR(transfer->Await(deadline));
  }
  return absl::OkStatus();
}

void Courier::Serve() {
  std::unique_lock lock(mutex_);
  Deadline next_look = Deadline::After(kWatchInterval);
  while (!stopping_) {
    const bool in_charge = mailroom_.pending() && drivers_ == 0;
    const uint32_t ticket = in_charge ? bell_.Arm() : bell_.Peek();
    if (mailroom_.pending() && next_look.Expired()) {
      mailroom_.Watch();
      mailroom_.Unblock();
      next_look = Deadline::After(kWatchInterval);
    }
    if (mailroom_.Progress() && in_charge) {
      Poll(lock, kAnySource, [&] {
        return stopping_ || !mailroom_.pending() || drivers_ > 1 || next_look.Expired();
      });
      continue;
    }
    // Staying awake for one more interval spares a steady stream of posts from waking this thread.
    dormant_ = !std::exchange(posted_, false) && !mailroom_.pending();
    const Duration limit = dormant_ ? kForever : kWatchInterval;
    lock.unlock();
    bell_.Sleep(ticket, limit);
    lock.lock();
    dormant_ = false;
  }
}

}  // namespace shoal::shm
