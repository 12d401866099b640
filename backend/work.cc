#include "backend/work.h"

#include "absl/strings/str_cat.h"
#include "backend/engine.h"
#include "base/callbacks.h"
#include "base/completion.h"
#include "base/status.h"
#include "collectives/transfer.h"

namespace shoal {
namespace {

absl::Status Outcome(const Completion& completion, const Transfer* transfer) {
  // A collective's error already says which call it was.
  if (transfer == nullptr || completion.status().ok()) return completion.status();
  return Annotate(NameOf(transfer->operation), completion.status());
}

struct QueueOfNoGroup {
  CallbackQueue queue;
};

struct QueueOfReleases {
  CallbackQueue queue;
};

void PostWhenDone(Completion& completion, CallbackQueue::Handle entry,
                  std::function<void()> callback) {
  completion.AddHook([entry = std::move(entry), callback = std::move(callback)]() mutable {
    CallbackQueue::Post(entry, std::move(callback));
  });
}

}  // namespace

Work Work::Finished(absl::Status status) {
  auto completion = std::make_shared<Completion>();
  completion->Finish(std::move(status));
  return {{}, std::move(completion), nullptr};
}

bool Work::seen_done() const { return completion_->done() || stamp_.inherited(); }

bool Work::done() const {
  if (seen_done()) return true;
  const std::shared_ptr<Engine> engine = transfer_ != nullptr ? engine_.lock() : nullptr;
  if (engine) engine->Hurry(*transfer_);
  return completion_->done();
}

absl::Status Work::Wait() const { return Wait(kForever); }

absl::Status Work::Wait(Duration timeout) const {
  if (completion_->done()) return Outcome(*completion_, transfer_);
  if (stamp_.inherited()) return InheritedGroupError();
  // A group finishes all its work before it goes.
  if (const std::shared_ptr<Engine> engine = engine_.lock()) {
    const absl::Status status = engine->Await(*completion_, transfer_, timeout);
    if (absl::IsDeadlineExceeded(status)) {
      return absl::DeadlineExceededError(absl::StrCat(
          "the wait timed out after ", FormatDuration(timeout), ". The work is still in progress"));
    }
    SHOAL_RETURN_IF_ERROR(status);
  }
  if (!completion_->done()) completion_->AwaitUninterruptibly();
  return Outcome(*completion_, transfer_);
}

void Work::OnDone(std::function<void(const absl::Status&)> callback) const {
  if (stamp_.inherited()) return callback(Wait());
  const std::shared_ptr<Engine> engine = engine_.lock();
  const CallbackQueue& queue = engine ? engine->callbacks() : PerProcess<QueueOfNoGroup>().queue;
  const absl::StatusOr<CallbackQueue::Handle> entry = queue.Register(
      transfer_ != nullptr ? CallbackQueue::Order::kAnyTime : CallbackQueue::Order::kAsReady);
  if (!entry.ok()) {
    // The callback can run only here, so the work must end first.
    if (engine && !done()) engine->Abort(entry.status());
    return callback(Wait());
  }
  if (engine && transfer_ != nullptr) {
    transfer_->Expect(engine->context().timeout());
    engine->Hurry(*transfer_);
  }
  PostWhenDone(*completion_, *entry,
               [callback = std::move(callback), completion = completion_, transfer = transfer_] {
                 callback(Outcome(*completion, transfer));
               });
}

void Work::ReleaseWhenDone(std::function<void()> release) const {
  if (stamp_.inherited()) return;
  const absl::StatusOr<CallbackQueue::Handle> entry =
      PerProcess<QueueOfReleases>().queue.RegisterApart();
  if (entry.ok()) return PostWhenDone(*completion_, *entry, std::move(release));
  // With no thread to release it on, what `release` holds is kept for ever.
  [[maybe_unused]] const auto* kept = new std::function<void()>(std::move(release));
}

int Work::source() const {
  return transfer_ != nullptr && completion_->done() ? transfer_->peer : kAnySource;
}

}  // namespace shoal
