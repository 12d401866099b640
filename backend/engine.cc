#include "backend/engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "allocator/allocator.h"
#include "base/failure.h"
#include "base/interrupt.h"
#include "base/settings.h"
#include "base/status.h"
#include "collectives/call.h"
#include "collectives/group/long_wait.h"
#include "stream/stream.h"

namespace shoal {
namespace {

// A destroy that has waited this long says for whom. It is more than an exit ever waits.
constexpr Duration kQuietWait = std::chrono::seconds(2);

void SayWhomDestroyWaitsFor(const GroupContext& context, absl::Span<const int> ranks,
                            absl::string_view what) {
  SayOnce(absl::StrCat("destroying a group waits for ", context.names().List(ranks), " to ", what,
                       ", until the group's timeout. Aborting the group would not wait"));
}

absl::Status ReentryError() {
  return absl::FailedPreconditionError(
      "a signal handler can't wait for the group whose call it has interrupted");
}

absl::Status CheckTransfer(Operation operation, const Buffer& buffer, int peer, int size) {
  if ((peer < 0 || peer >= size) && (peer != kAnySource || operation == Operation::kSend)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the peer is ", peer, ", but the group has ", size, " ranks"));
  }
  return CheckBuffer(buffer);
}

// Shows in the call record that a thread sleeps until `transfer` ends, or if that is null, until a
// started collective does.
class Sleeper {
 public:
  Sleeper(GroupContext& context, ProgressEngine& messages, Transfer* transfer)
      : context_(context), messages_(messages), transfer_(transfer) {
    if (transfer != nullptr) {
      message_ = messages.BeginSleep(*transfer);
    } else {
      context.record().AddWaiters(1);
    }
  }
  Sleeper(const Sleeper&) = delete;
  Sleeper& operator=(const Sleeper&) = delete;

  ~Sleeper() {
    if (transfer_ != nullptr) {
      messages_.EndSleep(*transfer_, Clock::now() - began_);
    } else {
      context_.record().AddWaiters(-1);
    }
  }

  void WarnIfLong() {
    warned_ = warned_ || WarnOfMessage(context_, message_, Clock::now() - began_);
  }

 private:
  GroupContext& context_;
  ProgressEngine& messages_;
  Transfer* const transfer_;
  const Clock::time_point began_ = Clock::now();
  Signature message_;
  bool warned_ = false;
};

}  // namespace

absl::Status InheritedGroupError() {
  return absl::FailedPreconditionError(
      "this group belongs to the process that this one was forked from. Destroy it here, and make "
      "a new one");
}

Engine::Engine(Joined joined)
    : context_(std::move(joined.context)),
      communicator_(std::move(joined.communicator)),
      messages_(std::move(joined.messages)) {
  succeeded_->Finish(absl::OkStatus());
}

[[gnu::flatten]] absl::Status Engine::Run(const Collective& collective) {
  return RunNowOrInTurn([&](const auto& run) { return run(collective); });
}

absl::Status Engine::Run(absl::FunctionRef<absl::Status(Runner)> batch) {
  return RunNowOrInTurn(batch);
}

template <typename Batch>
absl::Status Engine::RunNowOrInTurn(const Batch& batch) {
  if (sequencer_.TryBeginTurn()) [[likely]] {
    absl::Status status = RunBatch(batch, PendingWork());
    sequencer_.EndTurn();
    return status;
  }
  if (sequencer_.HasTurnOnThisThread()) return ReentryError();
  return Start(batch).Wait();
}

[[gnu::noinline]] Work Engine::Start(std::function<absl::Status(Runner)> batch) {
  if (left_.load()) return Work::Finished(DestroyedError());
  auto completion = std::make_shared<Completion>();
  context_->record().AddQueued(1);
  const absl::Status status = sequencer_.Enqueue(
      [this, batch = std::move(batch), earlier = PendingWork()] {
        context_->record().AddQueued(-1);
        return RunBatch(batch, earlier);
      },
      completion);
  if (status.ok()) return {weak_from_this(), std::move(completion), nullptr};
  context_->record().AddQueued(-1);
  Abort(status);
  return Work::Finished(status);
}

template <typename Batch>
absl::Status Engine::RunBatch(const Batch& batch, const std::optional<Event>& earlier_work) {
  if (communicator_ == nullptr) [[unlikely]] {
    return DestroyedError();
  }
  bool refused = false;
  absl::Status status =
      earlier_work ? AwaitEvent(*earlier_work, context_->timeout()) : absl::OkStatus();
  if (status.ok()) {
    status = batch([&](const Collective& collective) {
      absl::Status result = RunCollective(collective);
      refused = !result.ok();  // Any other error has failed the group already.
      return result;
    });
  }
  // Peers would otherwise wait for, or be paired with, a call that this rank never made.
  if (!status.ok() && !refused) Abort(status);
  return status;
}

absl::Status Engine::RunCollective(const Collective& collective) {
  const Call call(collective, context_->rank(), context_->size(),
                  collective.timeout.value_or(context_->timeout()));
  CallRecord& record = context_->record();
  const uint64_t number = record.Begin(call);
  const absl::StatusOr<Route> route = collective.device_runner == nullptr
                                          ? communicator_->Run(call)
                                          : collective.device_runner->Run(call, *communicator_);
  if (route.ok()) [[likely]] {
    record.End(*route);
    traffic_.Count(collective.operation, *route, call.passed_bytes());
    return absl::OkStatus();
  }
  record.EndInFailure();
  return Explain(call, number, route.status());
}

[[gnu::cold, gnu::noinline]] absl::Status Engine::Explain(const Call& call, uint64_t number,
                                                          const absl::Status& error) {
  const std::string name = absl::StrCat(call.traits().name, " (call ", number, ")");
  if (!failed_call_.ok()) return Annotate(name + ": the group failed earlier", failed_call_);
  absl::Status status = Annotate(name, error);
  if (Failure::Of(error)) {
    failed_call_ = status;
    sequencer_.EndReservations();
  }
  return status;
}

[[gnu::noinline]] absl::Status Engine::AwaitEvent(const Event& event, Duration timeout) {
  const Deadline deadline = Deadline::After(timeout);
  while (true) {
    const absl::Status status =
        event.Synchronize(std::min(deadline, Deadline::After(kWatchInterval)));
    if (event.Query()) return Annotate("earlier work on the stream", event.Synchronize(deadline));
    if (!absl::IsDeadlineExceeded(status) || deadline.Expired()) {
      return Annotate("waiting for earlier work on the stream", status);
    }
    SHOAL_RETURN_IF_ERROR(context_->failure());
    SHOAL_RETURN_IF_ERROR(CheckInterrupt());
  }
}

Work Engine::Post(Operation operation, Buffer buffer, int peer, int64_t tag, bool allow_shorter) {
  absl::Status status = CheckTransfer(operation, buffer, peer, context_->size());
  if (const std::optional<Event> earlier = PendingWork(); earlier && status.ok()) {
    status = AwaitEvent(*earlier, context_->timeout());
  }
  if (!status.ok()) return Work::Finished(Annotate(NameOf(operation), status));

  if (operation == Operation::kSend && messages_->TrySend(buffer, peer, tag)) {
    if (tag != kLabelTag) traffic_.Count(operation, Route::kStaged, buffer.bytes());
    return {weak_from_this(), succeeded_, succeeded_.get()};
  }
  const auto transfer = std::make_shared<Transfer>(operation, buffer, peer, tag, allow_shorter);
  if (!messages_->Post(transfer))
    return Work::Finished(Annotate(NameOf(operation), DestroyedError()));
  const Topology& topology = context_->topology();
  const bool local = peer == kAnySource ? topology.machines() == 1 : topology.IsNeighbour(peer);
  if (tag != kLabelTag)
    traffic_.Count(operation, local ? Route::kStaged : Route::kGloo, buffer.bytes());
  Work work(weak_from_this(), transfer, transfer.get());
  if (auto block = transfer->done() ? nullptr : Retain(buffer.data)) {
    work.ReleaseWhenDone([block = std::move(block)] {});
  }
  return work;
}

absl::Status Engine::Await(Completion& completion, Transfer* transfer, Duration timeout) {
  const Deadline deadline = timeout == kForever ? Deadline::Never() : Deadline::After(timeout);
  if (transfer != nullptr) {
    messages_->Drive(*transfer, timeout);
    // Only now, as reading the clock would be a tenth of a tiny message's time.
    if (timeout == kForever && !transfer->done()) transfer->Expect(context_->timeout());
  } else if (sequencer_.HasTurnOnThisThread()) {
    return ReentryError();
  } else if (timeout == kForever) {
    sequencer_.Help(completion);  // A thread that runs a task can't leave it when time is up.
  }
  if (completion.done()) return absl::OkStatus();
  Sleeper sleeper(*context_, *messages_, transfer);
  while (!completion.done()) {
    absl::Status status = completion.Await(std::min(deadline, Deadline::After(kWatchInterval)));
    if (absl::IsCancelled(status)) {
      // The caller is about to take its buffers back, so the work must end first.
      Abort(status);
      completion.AwaitUninterruptibly();
      return Failure{Failure::Kind::kInterrupted, context_->names().Global({context_->rank()}),
                     context_->calls(), std::string(status.message())}
          .ToStatus();
    }
    if (!status.ok() && deadline.Expired()) return status;
    if (!status.ok() && transfer != nullptr) {
      Hurry(*transfer);
      sleeper.WarnIfLong();
    }
    if (!status.ok()) EndReservationsIfFailed();
  }
  return absl::OkStatus();
}

[[gnu::noinline]] void Engine::Abort(const absl::Status& cause) {
  context_->Abort(cause).IgnoreError();
  sequencer_.EndReservations();
}

[[gnu::noinline]] void Engine::EndReservationsIfFailed() {
  if (!context_->failure().ok()) sequencer_.EndReservations();
}

bool Engine::CancelReceivesAndLookForWork() {
  if (!messages_->PrepareToLeave(/*soon=*/false).empty() || !sequencer_.TryBeginTurn()) return true;
  sequencer_.EndTurn();
  return false;
}

absl::Status Engine::FinishTransfers(Deadline deadline) {
  const std::vector<std::shared_ptr<Transfer>> pending =
      messages_->PrepareToLeave(/*soon=*/deadline != Deadline::Never());
  const Deadline quiet_until = std::min(deadline, Deadline::After(kQuietWait));
  for (const std::shared_ptr<Transfer>& transfer : pending) {
    transfer->Expect(context_->timeout());
    absl::Status status = Await(*transfer, transfer.get(), quiet_until.Remaining());
    if (absl::IsDeadlineExceeded(status) && !deadline.Expired()) {
      SayWhomDestroyWaitsFor(
          *context_, {transfer->peer},
          transfer->operation == Operation::kSend ? "receive a message" : "finish a send");
      status = Await(*transfer, transfer.get(), deadline.Remaining());
    }
    SHOAL_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

void Engine::Shutdown(Deadline deadline) {
  if (left_.load()) return;
  const absl::Status cancelled = Failure{.kind = Failure::Kind::kLeft,
                                         .ranks = context_->names().Global({context_->rank()}),
                                         .text = "left the group with work still pending"}
                                     .ToStatus();
  // In a signal handler, the interrupted call can end only after this returns.
  if (sequencer_.HasTurnOnThisThread()) return Abort(cancelled);
  // Nor does one want to take up the wait that it has interrupted.
  if (InInterruptCheck()) deadline = Deadline::After({});

  const auto leave = [&] {
    if (!FinishTransfers(deadline).ok()) Abort(cancelled);
    left_.store(true);
    messages_->Close();
    context_->Leave();  // Before Gloo's connections close, so that the peers know why they do.
    communicator_.reset();
    return absl::OkStatus();
  };
  const auto left = std::make_shared<Completion>();
  while (true) {
    if (sequencer_.TryBeginTurn()) {
      leave().IgnoreError();
      sequencer_.EndTurn();
      break;
    }
    if (sequencer_.Enqueue(leave, left).ok()) {
      absl::Status status;
      while (absl::IsDeadlineExceeded(
                 status = left->Await(std::min(deadline, Deadline::After(kQuietWait)))) &&
             !deadline.Expired()) {
        EndReservationsIfFailed();
        const std::vector<int> late = context_->late_ranks();
        if (!late.empty()) SayWhomDestroyWaitsFor(*context_, late, "take part in a collective");
      }
      if (!status.ok()) Abort(cancelled);
      left->AwaitUninterruptibly();
      break;
    }
    Abort(cancelled);  // With no thread to queue for, make whoever has the turn give it up.
    std::this_thread::sleep_for(kWatchInterval);
  }
  sequencer_.Stop();
}

}  // namespace shoal
