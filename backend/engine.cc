#include "backend/engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "allocator/allocator.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/call.h"
#include "stream/stream.h"

namespace shoal {
namespace {

absl::Status ShutDownError() { return absl::FailedPreconditionError("the group was destroyed"); }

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

}  // namespace

absl::Status InheritedGroupError() {
  return absl::FailedPreconditionError(
      "this group belongs to the process that this one was forked from. Destroy it here, and make "
      "a new one");
}

Engine::Engine(Joined joined, int rank, RankNames names, Duration timeout)
    : run_(joined.run),
      on_one_machine_(joined.on_one_machine),
      rank_(rank),
      names_(std::move(names)),
      timeout_(timeout),
      communicator_(std::move(joined.communicator)) {}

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
  if (communicator() == nullptr) return Work::Finished(ShutDownError());
  auto completion = std::make_shared<Completion>();
  const absl::Status status =
      sequencer_.Enqueue([this, batch = std::move(batch),
                          earlier = PendingWork()] { return RunBatch(batch, earlier); },
                         completion);
  if (status.ok()) return {weak_from_this(), std::move(completion), nullptr};
  Abort(status);
  return Work::Finished(status);
}

template <typename Batch>
absl::Status Engine::RunBatch(const Batch& batch, const std::optional<Event>& earlier_work) {
  if (communicator_ == nullptr) [[unlikely]] {
    return ShutDownError();
  }
  bool refused = false;
  absl::Status status = earlier_work ? AwaitEvent(*earlier_work) : absl::OkStatus();
  if (status.ok()) {
    status = batch([&](const Collective& collective) {
      absl::Status result = RunCollective(collective);
      refused = !result.ok() && absl::IsInvalidArgument(result);
      return result;
    });
  }
  // Peers would otherwise wait for, or be paired with, a call that this rank never made.
  if (!status.ok() && !refused) Abort(status);
  return status;
}

absl::Status Engine::RunCollective(const Collective& collective) {
  const uint64_t number = calls() + 1;
  calls_.store(number, std::memory_order_relaxed);
  const Call call(collective, rank_, names_.size(), collective.timeout.value_or(timeout()));
  const absl::StatusOr<Route> route = communicator_->Run(call);
  if (route.ok()) [[likely]] {
    traffic_.Count(collective.operation, *route, call.passed_bytes());
    return absl::OkStatus();
  }
  return Explain(call, number, route.status());
}

[[gnu::cold, gnu::noinline]] absl::Status Engine::Explain(const Call& call, uint64_t number,
                                                          const absl::Status& error) {
  const std::string name = absl::StrCat(call.traits().name, " (call ", number, ")");
  if (!failed_call_.ok()) return Annotate(name + ": the group failed earlier", failed_call_);
  absl::Status status = Annotate(name, error);
  if (!communicator_->failure().ok()) failed_call_ = status;
  return status;
}

[[gnu::noinline]] absl::Status Engine::AwaitEvent(const Event& event) {
  const Deadline deadline = Deadline::After(timeout());
  while (true) {
    const absl::Status status =
        event.Synchronize(std::min(deadline, Deadline::After(kWatchInterval)));
    if (event.Query()) return Annotate("earlier work on the stream", event.Synchronize(deadline));
    if (!absl::IsDeadlineExceeded(status) || deadline.Expired()) {
      return Annotate("waiting for earlier work on the stream", status);
    }
    SHOAL_RETURN_IF_ERROR(failure());
    SHOAL_RETURN_IF_ERROR(CheckInterrupt());
  }
}

Work Engine::Post(Operation operation, Buffer buffer, int peer, int64_t tag) {
  const std::shared_ptr<Communicator> route = communicator();
  absl::Status status =
      route ? CheckTransfer(operation, buffer, peer, names_.size()) : ShutDownError();
  if (const std::optional<Event> earlier = PendingWork(); earlier && status.ok()) {
    status = AwaitEvent(*earlier);
  }
  if (!status.ok()) return Work::Finished(Annotate(NameOf(operation), status));

  const auto transfer = std::make_shared<Transfer>(operation, buffer, peer, tag);
  traffic_.Count(operation, route->Post(transfer), buffer.bytes());
  Work work(weak_from_this(), transfer, transfer.get());
  if (auto block = transfer->done() ? nullptr : Retain(buffer.data)) {
    work.ReleaseWhenDone([block = std::move(block)] {});
  }
  return work;
}

absl::Status Engine::Await(Completion& completion, Transfer* transfer, Duration timeout) {
  const Deadline deadline = Deadline::After(timeout);
  if (transfer != nullptr) {
    if (timeout == kForever) transfer->Expect(this->timeout());
    if (const std::shared_ptr<Communicator> route = communicator())
      route->Drive(*transfer, deadline);
  } else if (sequencer_.HasTurnOnThisThread()) {
    return ReentryError();
  } else if (timeout == kForever) {
    sequencer_.Help(completion);  // A thread that runs a task can't leave it when time is up.
  }
  absl::Status status = completion.Await(deadline);
  if (absl::IsCancelled(status)) {
    // The caller is about to take its buffers back, so the work must end first.
    Abort(status);
    completion.AwaitUninterruptibly();
  }
  return status;
}

void Engine::Hurry(const Transfer& transfer) {
  if (const std::shared_ptr<Communicator> route = communicator()) {
    route->Drive(transfer, Deadline::After({}));
  }
}

[[gnu::noinline]] void Engine::Abort(const absl::Status& cause) {
  if (const std::shared_ptr<Communicator> route = communicator()) {
    route->Abort(absl::AbortedError(absl::StrCat(names_[rank_], ": ", cause.message())));
  }
  sequencer_.EndReservations();
}

absl::Status Engine::failure() {
  const std::shared_ptr<Communicator> route = communicator();
  return route ? route->failure() : ShutDownError();
}

absl::Status Engine::PresenceOf(int rank) {
  const std::shared_ptr<Communicator> route = communicator();
  return route ? route->PresenceOf(rank) : ShutDownError();
}

void Engine::Shutdown(Deadline deadline) {
  std::shared_ptr<Communicator> route = communicator();
  if (route == nullptr) return;
  const absl::Status cancelled = absl::AbortedError("left the group with work still pending");
  // In a signal handler, the interrupted call can end only after this returns.
  if (sequencer_.HasTurnOnThisThread()) return Abort(cancelled);
  // Nor does one want to take up the wait that it has interrupted.
  if (InInterruptCheck()) deadline = Deadline::After({});

  const auto leave = [&] {
    if (!route->FinishTransfers(timeout(), deadline).ok()) Abort(cancelled);
    const std::lock_guard lock(mutex_);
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
      if (!left->Await(deadline).ok()) Abort(cancelled);
      left->AwaitUninterruptibly();
      break;
    }
    Abort(cancelled);  // With no thread to queue for, make whoever has the turn give it up.
    std::this_thread::sleep_for(kWatchInterval);
  }
  sequencer_.Stop();
}

std::shared_ptr<Communicator> Engine::communicator() {
  const std::lock_guard lock(mutex_);
  return communicator_;
}

}  // namespace shoal
