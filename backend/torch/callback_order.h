// The order of the collectives that callbacks issue during a backward pass.
//
// A DDP hook such as PowerSGD issues more collectives from its future's callbacks. On another
// thread those would race the next bucket's hook, and ranks would issue them in different orders.
// Under NCCL a callback runs at once, inside `then`. Shoal gives the same order without making the
// hook wait: `then` reserves the position that the callback's calls would have had.

#ifndef SHOAL_BACKEND_TORCH_CALLBACK_ORDER_H_
#define SHOAL_BACKEND_TORCH_CALLBACK_ORDER_H_

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "backend/process_group.h"
#include "backend/reservation.h"
#include "base/callbacks.h"

namespace shoal::torch_adapter {

// What the code that registers a callback is doing.
enum class Caller : uint8_t {
  kOrdinary,
  kBackwardPass,  // Its later calls in the same group follow the callback's.
  kDdpHook,       // Its later calls in every group do.
  kDdpReducer,    // DDP's own C++, whose callbacks issue no calls.
};

// Null for a caller that needs none.
std::shared_ptr<Reservation> ReserveForCallback(ProcessGroup& group, Caller caller);

// The queue for the callbacks that this thread reserves for. In a group's own queue they could
// wait behind a callback whose calls wait behind their reservation.
const CallbackQueue& QueueOfReservedCallbacks();

// Runs `callback`, whose calls take the positions of `reservation`, if that is not null.
void RunReserved(const std::shared_ptr<Reservation>& reservation,
                 absl::FunctionRef<void()> callback);
bool InReservedCallback();

// To be called before each collective. It extends the reservations of this thread's DDP hooks to
// `group`, since nobody can know in advance which groups a callback will use.
void ExtendReservationsTo(ProcessGroup& group);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_CALLBACK_ORDER_H_
