#include "collectives/group/group_context.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/poll.h"
#include "base/status.h"
#include "collectives/group/failure_detector.h"

namespace shoal {

absl::Status DestroyedError() { return absl::FailedPreconditionError("the group was destroyed"); }

GroupContext::GroupContext(Topology topology, RankNames names, Token run, Duration timeout)
    : topology_(std::move(topology)), names_(std::move(names)), run_(run), timeout_(timeout) {}

absl::Status GroupContext::Enter(std::shared_ptr<FailureDetector> detector,
                                 std::unique_ptr<RecordMemory> record) {
  record_.Open(std::move(record));
  detector_ = std::move(detector);
  const absl::Status started = detector_->Start();
  return started.ok() ? started : FailHere(started);
}

void GroupContext::Leave() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<FailureDetector> detector = std::move(detector_);
  lock.unlock();
  if (detector != nullptr) detector->Leave(calls());
  record_.Close();
}

std::shared_ptr<FailureDetector> GroupContext::DetectorIfEntered() const {
  const std::lock_guard lock(mutex_);
  return detector_;
}

void GroupContext::set_description(std::string description) {
  record_.SetDescription(description);
  const std::lock_guard lock(mutex_);
  description_ = std::move(description);
}

std::string GroupContext::InGroup() const {
  const std::lock_guard lock(mutex_);
  return description_.empty() ? "" : absl::StrCat(" (in group \"", description_, "\")");
}

std::string GroupContext::LastCallsOf(absl::Span<const int> ranks) const {
  constexpr size_t kMostRanks = 4;
  std::string text;
  for (const int rank : ranks.subspan(0, kMostRanks)) {
    const std::string last = record_.LastCallOf(rank);
    if (last.empty()) continue;
    absl::StrAppend(&text, text.empty() ? ". The call record shows that " : "; ", names_[rank], " ",
                    last);
  }
  return text;
}

std::vector<int> GroupContext::late_ranks() const {
  const std::lock_guard lock(mutex_);
  return late_ranks_;
}

void GroupContext::NoteLateRanks(std::vector<int> ranks) {
  record_.NoteLateRanks(ranks);
  const std::lock_guard lock(mutex_);
  late_ranks_ = std::move(ranks);
}

absl::Status GroupContext::failure() const {
  const std::shared_ptr<FailureDetector> detector = DetectorIfEntered();
  if (detector == nullptr) return DestroyedError();
  absl::Status status = detector->failure();
  if (status.ok()) return status;
  record_.NoteFailure(status.message());
  std::optional<Failure> failure = Failure::Of(status);
  if (!failure) return status;
  failure->text += InGroup();
  return failure->ToStatus(status.code());
}

absl::Status GroupContext::Attributed(const absl::Status& cause, absl::StatusCode code) const {
  Failure failure = Failure::Of(cause).value_or(
      Failure{.kind = absl::IsCancelled(cause)          ? Failure::Kind::kInterrupted
                      : absl::IsDeadlineExceeded(cause) ? Failure::Kind::kTimeout
                                                        : Failure::Kind::kAborted,
              .ranks = names_.Global({rank()}),
              .text = std::string(cause.message())});
  failure.call = calls();
  return failure.ToStatus(code);
}

absl::Status GroupContext::WithLastCalls(const absl::Status& cause) const {
  std::optional<Failure> failure = Failure::Of(cause);
  // A disagreement quotes every rank's call already.
  if (!failure || failure->kind == Failure::Kind::kDisagreement) return cause;
  std::vector<int> faulty;
  for (int rank = 0; rank < size(); ++rank) {
    if (std::ranges::count(failure->ranks, names_.Global({rank})[0]) > 0) faulty.push_back(rank);
  }
  failure->text += LastCallsOf(faulty);
  return failure->ToStatus(cause.code());
}

absl::Status GroupContext::Fail(const absl::Status& cause) {
  if (const std::shared_ptr<FailureDetector> detector = DetectorIfEntered()) {
    if (!detector->segment().failed()) {
      detector->Fail(WithLastCalls(Attributed(cause, cause.code()))).IgnoreError();
    }
  }
  return failure();
}

absl::Status GroupContext::FailHere(const absl::Status& cause) {
  return Fail(Annotate(names_[rank()], cause));
}

absl::Status GroupContext::Abort(const absl::Status& cause) {
  return FailHere(Attributed(cause, absl::StatusCode::kAborted));
}

absl::Status GroupContext::CheckPresence(int rank) const {
  const std::shared_ptr<FailureDetector> detector = DetectorIfEntered();
  if (detector == nullptr) return DestroyedError();
  const Presence presence = detector->PresenceOf(rank);
  if (presence == Presence::kHere) return absl::OkStatus();
  const bool left = presence == Presence::kLeft;
  // A launcher that sees one rank die kills the rest, and the one waited for may be of those.
  std::vector<int> gone;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank || (!left && detector->PresenceOf(peer) == Presence::kDead)) {
      gone.push_back(peer);
    }
  }
  const char* const what = left               ? " has exited or destroyed the group"
                           : gone.size() == 1 ? " has died"
                                              : " have died";
  return Failure{.kind = left ? Failure::Kind::kLeft : Failure::Kind::kDied,
                 .ranks = names_.Global(gone),
                 .text = absl::StrCat(names_.List(gone), what,
                                      " while others still need it. Look for the cause in its "
                                      "output")}
      .ToStatus();
}

absl::Status GroupContext::FailForLostConnection(int rank, const absl::Status& broken) {
  const absl::Status explanation =
      PollUntil(Deadline::After(std::chrono::seconds(2)), [&]() -> absl::StatusOr<bool> {
        const absl::Status absence = CheckPresence(rank);
        SHOAL_RETURN_IF_ERROR(failure());
        SHOAL_RETURN_IF_ERROR(absence);
        return false;
      }).status();
  if (!explanation.ok()) return Fail(explanation);
  return Fail(Failure{.kind = Failure::Kind::kAborted,
                      .ranks = names_.Global({this->rank(), rank}),
                      .text = absl::StrCat(names_[this->rank()], " has lost its connection to ",
                                           names_[rank], ": ", broken.message())}
                  .ToStatus(broken.code()));
}

}  // namespace shoal
