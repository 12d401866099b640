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
  if (topology_.machines() > 1) detector_->control().SetCallCounter([this] { return calls(); });
  const absl::Status started = detector_->Start();
  return started.ok() ? started : FailHere(started);
}

void GroupContext::Leave() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<FailureDetector> detector = std::move(detector_);
  lock.unlock();
  if (detector != nullptr) detector->Leave(calls());
  if (detector != nullptr && topology_.machines() > 1) detector->control().SetCallCounter(nullptr);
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

// Nothing for a rank that is stopped or cut off.
std::vector<std::optional<uint64_t>> GroupContext::AskForCalls(absl::Span<const int> ranks) const {
  constexpr Duration kLongestAnswer = std::chrono::milliseconds(500);
  net::ControlConnections& control = detector().control();
  for (const int rank : ranks) control.AskForCalls(rank);
  std::vector<std::optional<uint64_t>> answers(ranks.size());
  PollUntil(Deadline::After(kLongestAnswer), [&] {
    std::ranges::transform(ranks, answers.begin(), [&](int rank) { return control.CallsOf(rank); });
    return !failure().ok() || std::ranges::count(answers, std::optional<uint64_t>()) == 0;
  }).IgnoreError();
  return answers;
}

absl::Status GroupContext::FailForSilence(int peer, Duration timeout) {
  std::vector<int> remote;
  for (int rank = 0; rank < size(); ++rank) {
    if (!topology_.IsNeighbour(rank)) remote.push_back(rank);
  }
  const std::vector<std::optional<uint64_t>> answers = AskForCalls(remote);
  std::vector<int> silent;
  std::vector<int> behind;
  for (size_t i = 0; i < remote.size(); ++i) {
    if (!answers[i]) silent.push_back(remote[i]);
    if (answers[i] && *answers[i] < calls()) behind.push_back(remote[i]);
  }
  // A rank that is behind may only be waiting for a silent one, even of a third machine.
  int machine = topology_.MachineOf(peer);
  const auto elsewhere = [&](int rank) { return topology_.MachineOf(rank) != machine; };
  if (!silent.empty() && std::ranges::all_of(silent, elsewhere)) {
    machine = topology_.MachineOf(silent[0]);
  }
  const absl::Span<const int> ranks = topology_.ranks(machine);
  std::vector<int>& late = silent.empty() ? behind : silent;
  std::erase_if(late, elsewhere);
  if (!late.empty() && silent.size() < ranks.size()) {
    return Fail(TimeoutError(names_, late, timeout, "take part"));
  }
  return Fail(TimeoutError(names_, ranks, timeout, "take part",
                           "the machine of " + names_.List(ranks),
                           "Check the network to it. If it is only slow, raise the timeout"));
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
  // The kernel gives up on a cut link after some minutes, which may be before the timeout.
  const absl::Span<const int> machine = topology_.ranks(topology_.MachineOf(rank));
  if (std::ranges::none_of(AskForCalls(machine), [](const auto& a) { return a.has_value(); })) {
    return Fail(
        Failure{.kind = Failure::Kind::kTimeout,
                .ranks = names_.Global(machine),
                .text = absl::StrCat("the connection to the machine of ", names_.List(machine),
                                     " timed out, and it does not answer. Check the network to it")}
            .ToStatus());
  }
  return Fail(Failure{.kind = Failure::Kind::kAborted,
                      .ranks = names_.Global({this->rank(), rank}),
                      .text = absl::StrCat(names_[this->rank()], " has lost its connection to ",
                                           names_[rank], ": ", broken.message())}
                  .ToStatus(broken.code()));
}

}  // namespace shoal
