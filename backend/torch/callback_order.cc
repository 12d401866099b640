#include "backend/torch/callback_order.h"

#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/fork.h"

namespace shoal::torch_adapter {
namespace {

// Spares other programs the look at thread-local state. A thread need see only its own store.
constinit std::atomic<bool> ever_reserved{false};

struct Outstanding {
  std::weak_ptr<Reservation> reservation;
  Caller caller;
};

// This thread's reservations whose callbacks have not returned, oldest first.
thread_local std::vector<Outstanding> outstanding;

void ExtendTo(ProcessGroup& group, bool hooks_only) {
  std::erase_if(outstanding, [](const Outstanding& entry) { return entry.reservation.expired(); });
  for (const auto& [weak, caller] : outstanding) {
    if (hooks_only && caller != Caller::kDdpHook) continue;
    if (const std::shared_ptr<Reservation> reservation = weak.lock()) group.Reserve(*reservation);
  }
}

constinit thread_local Reservation* reservation_in_use = nullptr;

struct ThreadQueue {
  ProcessStamp stamp;
  CallbackQueue queue;
};

}  // namespace

std::shared_ptr<Reservation> ReserveForCallback(ProcessGroup& group, Caller caller) {
  if (caller == Caller::kOrdinary || caller == Caller::kDdpReducer) return nullptr;
  ever_reserved.store(true, std::memory_order_relaxed);
  // Earlier callbacks run first, so their calls must not queue behind this one's position.
  ExtendTo(group, /*hooks_only=*/false);
  auto reservation = std::make_shared<Reservation>();
  group.Reserve(*reservation);
  outstanding.push_back({reservation, caller});
  return reservation;
}

const CallbackQueue& QueueOfReservedCallbacks() {
  thread_local std::optional<ThreadQueue> own;
  if (!own || own->stamp.inherited()) own.emplace(ThreadQueue());
  return own->queue;
}

void RunReserved(const std::shared_ptr<Reservation>& reservation,
                 absl::FunctionRef<void()> callback) {
  if (reservation == nullptr) return callback();
  const absl::Cleanup restore = [outer = std::exchange(reservation_in_use, reservation.get())] {
    reservation_in_use = outer;
  };
  reservation->Use(callback);
}

bool InReservedCallback() { return reservation_in_use != nullptr; }

void ExtendReservationsTo(ProcessGroup& group) {
  if (ever_reserved.load(std::memory_order_relaxed)) ExtendTo(group, /*hooks_only=*/true);
}

}  // namespace shoal::torch_adapter
