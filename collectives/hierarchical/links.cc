#include "collectives/hierarchical/links.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/hierarchical/scratch.h"

namespace shoal::hierarchical {
namespace {

// Time for a timeout on another machine to be heard of.
constexpr Duration kMargin = std::chrono::milliseconds(250);

constexpr Duration Plus(Duration a, Duration b) { return a + std::min(b, kForever - a); }

}  // namespace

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
  return status.ok() ? status : watch_.Fail(status);
}

absl::Status Links::Await(std::vector<Parcel>& parcels, bool machines) {
  const Deadline deadline = Deadline::After(Plus(timeout_, kMargin));
  for (Parcel& parcel : parcels) {
    const int peer = parcel.peer();
    const absl::Span<const int> late =
        machines ? topology_.ranks(peer) : absl::MakeConstSpan(&peer, 1);
    SHOAL_RETURN_IF_ERROR(watch_.Await(parcel, late[0], [&] {
      SHOAL_RETURN_IF_ERROR(Annotate(watch_.names()[watch_.rank()], CheckInterrupt()));
      if (!deadline.Expired()) return absl::OkStatus();
      return absl::DeadlineExceededError(absl::StrCat(
          "timed out (the timeout is ", FormatDuration(timeout_), ") waiting for the machine of ",
          watch_.names().List(late),
          " to take part. Check the network to it. If it is only slow, raise the timeout"));
    }));
  }
  parcels.clear();
  return absl::OkStatus();
}

}  // namespace shoal::hierarchical
