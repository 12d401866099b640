#include "collectives/shrink/survivor_agreement.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/failure.h"
#include "base/poll.h"
#include "base/status.h"
#include "base/wire.h"
#include "collectives/group/group_segment.h"
#include "collectives/group/long_wait.h"
#include "collectives/signature.h"
#include "rendezvous/rank_names.h"

namespace shoal {
namespace {

// A look at a rank of this machine costs a system call, so each watch takes the next few.
constexpr Duration kWatchGap = std::chrono::milliseconds(1);

constexpr size_t kLongestError = 1024;

}  // namespace

// The store of one attempt. A change of view makes its calls fail, which ends the attempt.
class SurvivorAgreement::NoteStore final : public Store {
 public:
  explicit NoteStore(SurvivorAgreement& agreement)
      : agreement_(agreement), view_(agreement.view_), members_(agreement.Members()) {
    uint64_t digest = MixBits(view_.failed_attempts + 1);
    for (const int rank : view_.gone) digest = MixBits(digest + rank + 1);
    prefix_ = Encode(digest);
  }

  absl::Status Set(const std::string& key, const std::string& value) override {
    SHOAL_RETURN_IF_ERROR(Refresh());
    return agreement_.log_.Post(Encode(Stage::kKey, prefix_ + key, value), members_);
  }

  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override {
    SHOAL_RETURN_IF_ERROR(Refresh());
    const auto found = agreement_.keys_.find(prefix_ + key);
    if (found == agreement_.keys_.end()) return std::nullopt;
    return found->second;
  }

 private:
  absl::Status Refresh() {
    SHOAL_RETURN_IF_ERROR(agreement_.Observe());
    return agreement_.view_ == view_ ? absl::OkStatus()
                                     : absl::AbortedError("the survivors have changed");
  }

  SurvivorAgreement& agreement_;
  const View view_;
  const std::vector<int> members_;
  std::string prefix_;
};

SurvivorAgreement::SurvivorAgreement(GroupContext& context)
    : context_(context), log_(context.topology()), positions_(context.size()) {}

absl::Status SurvivorAgreement::Run(absl::Span<const int> excluded, Form form) {
  SHOAL_RETURN_IF_ERROR(withdrawal_);
  std::shared_ptr<FailureDetector> detector = context_.DetectorIfEntered();
  if (detector == nullptr) return DestroyedError();
  const absl::Cleanup close = [this] { log_.Close(); };
  SHOAL_RETURN_IF_ERROR(log_.Open(std::move(detector)));
  SHOAL_RETURN_IF_ERROR(Begin(excluded));

  absl::Status status = Agree(form);
  // A member may have committed to the group that this rank is about to drop. A later call could
  // exclude that member, and so form a second group.
  if (!status.ok()) return built_ ? Withdraw(std::move(status)) : status;
  view_ = *built_;
  SHOAL_RETURN_IF_ERROR(Post(Stage::kCommitted));
  withdrawal_ = DestroyedError();
  // Another thread may have left the group meanwhile, and the members have gone on without it.
  return context_.DetectorIfEntered() != nullptr ? absl::OkStatus() : DestroyedError();
}

absl::Status SurvivorAgreement::Begin(absl::Span<const int> excluded) {
  // Whoever begins first is right: a rank that resumes must not turn on those that excluded it.
  const bool first_call = !std::exchange(begun_, true);
  ReadNotes();
  for (int rank = 0; first_call && rank < context_.size(); ++rank) {
    if (Excludes(rank)) return WithdrawAsExcluded();
  }
  view_.gone.insert(excluded.begin(), excluded.end());
  for (const int rank : Members()) {
    failed_before_ = std::max(failed_before_, positions_[rank].view.failed_attempts);
  }
  SHOAL_RETURN_IF_ERROR(Post(Stage::kProposed));
  // A rank whose note arrived ahead of that post may count on this one to have seen it.
  ReadNotes();
  for (int rank = 0; first_call && rank < context_.size(); ++rank) {
    if (!context_.topology().IsNeighbour(rank) && Excludes(rank)) return WithdrawAsExcluded();
  }
  return absl::OkStatus();
}

absl::Status SurvivorAgreement::Agree(Form form) {
  while (!committed_) {
    SHOAL_ASSIGN_OR_RETURN(const bool agreed, Await([&] { return MembersNotAt(Stage::kProposed); },
                                                    "shrink the group too", kRaiseTheTimeout));
    if (!agreed) continue;
    built_.reset();
    // All members have outlived the last attempt, so it did not fail for a death.
    if (view_.failed_attempts > failed_before_ && last_failed_.gone == view_.gone.size()) {
      return DecodeError(last_failed_.error);
    }

    SHOAL_ASSIGN_OR_RETURN(
        const bool quorate,
        Await([&] { return RivalsElsewhere(); }, "answer or to end",
              "It may be forming a group of its own, as the machines in reach hold no majority"));
    if (!quorate) continue;
    SHOAL_RETURN_IF_ERROR(ClaimMachine());
    SHOAL_RETURN_IF_ERROR(Attempt(form));
    if (built_ != view_) continue;

    SHOAL_ASSIGN_OR_RETURN(const bool all_built, Await([&] { return MembersNotAt(Stage::kBuilt); },
                                                       "join the new group", kRaiseTheTimeout));
    if (all_built) break;
  }
  return absl::OkStatus();
}

// OK unless the caller should give up: a failed attempt only changes the view.
absl::Status SurvivorAgreement::Attempt(Form form) {
  const View attempted = view_;
  NoteStore store(*this);
  absl::Status status = form(store, Members());
  SHOAL_RETURN_IF_ERROR(withdrawal_);
  if (view_ != attempted) return absl::IsCancelled(status) ? status : absl::OkStatus();
  if (status.ok()) {
    built_ = view_;
    return Post(Stage::kBuilt);
  }
  last_failed_ = {view_.gone.size(), EncodeError(status, kLongestError)};
  SHOAL_RETURN_IF_ERROR(Adopt({view_.gone, view_.failed_attempts + 1}));
  return absl::IsCancelled(status) || absl::IsDeadlineExceeded(status) ? status : absl::OkStatus();
}

absl::StatusOr<bool> SurvivorAgreement::Await(absl::FunctionRef<std::vector<int>()> awaited,
                                              absl::string_view what, absl::string_view advice) {
  const View before = view_;
  const Duration timeout = context_.timeout();
  const Clock::time_point began = Clock::now();
  bool warned = false;
  std::vector<int> late;
  const auto poll = [&]() -> absl::StatusOr<bool> {
    SHOAL_RETURN_IF_ERROR(Observe());
    if (committed_ || view_ != before) return true;
    late = awaited();
    if (late.empty()) return true;
    warned = warned || WarnOfWait(context_, "a shrink", late, Clock::now() - began);
    return false;
  };
  SHOAL_ASSIGN_OR_RETURN(const bool in_time, PollUntil(Deadline::After(timeout), poll));
  if (!in_time) return TimeoutError(context_.names(), late, timeout, what, "", advice);
  return !committed_ && view_ == before;
}

absl::Status SurvivorAgreement::Observe() {
  SHOAL_RETURN_IF_ERROR(withdrawal_);
  if (context_.DetectorIfEntered() == nullptr) return Withdraw(DestroyedError());
  View next = view_;
  for (const int rank : FindGoneRanks()) next.gone.insert(rank);
  ReadNotes();  // Second, since a rank may have committed before it left.
  if (outvoted_) return WithdrawAsExcluded();

  const std::vector<int> members = Members();
  committed_ = std::ranges::any_of(members, [this](int rank) {
    return positions_[rank].stage == Stage::kCommitted && positions_[rank].view == built_;
  });
  if (committed_) return absl::OkStatus();
  for (const int rank : members) {
    const Position& position = positions_[rank];
    if (position.stage == Stage::kWithdrawn) next.gone.insert(rank);
    if (next.gone.contains(rank)) continue;
    if (Excludes(rank)) return WithdrawAsExcluded();
    next.gone.insert(position.view.gone.begin(), position.view.gone.end());
    if (position.view.failed_attempts > next.failed_attempts) {
      next.failed_attempts = position.view.failed_attempts;
      last_failed_ = position.last_failed;
    }
  }
  return next == view_ ? absl::OkStatus() : Adopt(std::move(next));
}

std::vector<int> SurvivorAgreement::FindGoneRanks() {
  if (!next_watch_.Expired()) return {};
  std::vector<int> gone;
  for (int left = context_.size(), neighbours = 0;
       left > 0 && neighbours < shm::GroupSegment::kRanksPerCheck; --left) {
    const int rank = last_watched_ = (last_watched_ + 1) % context_.size();
    if (rank == context_.rank() || view_.gone.contains(rank)) continue;
    neighbours += context_.topology().IsNeighbour(rank) ? 1 : 0;
    if (log_.HasGone(rank)) gone.push_back(rank);
  }
  next_watch_ = Deadline::After(kWatchGap);
  return gone;
}

void SurvivorAgreement::ReadNotes() {
  for (const auto& [author, note] : log_.Read()) {
    absl::string_view rest = note;
    Position position;
    if (!DecodePrefix(rest, position.stage)) continue;
    if (position.stage == Stage::kKey) {
      if (std::string key, value; Decode(rest, key, value)) keys_[key] = std::move(value);
    } else if (DecodePrefix(rest, position.view.failed_attempts, position.last_failed.gone,
                            position.last_failed.error)) {
      for (int rank = 0; DecodePrefix(rest, rank);) position.view.gone.insert(rank);
      const bool built = position.stage == Stage::kBuilt || position.stage == Stage::kCommitted;
      positions_[author] = std::move(position);
      outvoted_ |= built && Excludes(author);
    }
  }
}

absl::Status SurvivorAgreement::Adopt(View view) {
  view_ = std::move(view);
  keys_.clear();  // No attempt with this view begins before the post.
  return Post(Stage::kProposed);
}

// To the ranks that are gone as well, which is how a stopped one learns of it.
absl::Status SurvivorAgreement::Post(Stage stage) {
  std::string note = Encode(stage, view_.failed_attempts, last_failed_.gone, last_failed_.error);
  for (const int rank : view_.gone) note += Encode(rank);
  std::vector<int> everyone(context_.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  absl::Status status = log_.Post(note, everyone);
  if (withdrawal_.ok()) withdrawal_ = status;
  return status;
}

std::vector<int> SurvivorAgreement::Members() const {
  std::vector<int> members;
  for (int rank = 0; rank < context_.size(); ++rank) {
    if (!view_.gone.contains(rank)) members.push_back(rank);
  }
  return members;
}

// Observe has dealt with members that have committed or withdrawn.
std::vector<int> SurvivorAgreement::MembersNotAt(Stage least) const {
  std::vector<int> late = Members();
  std::erase_if(late, [&](int rank) {
    return positions_[rank].stage >= least && positions_[rank].view == view_;
  });
  return late;
}

// The ranks that could form another group, unless the members have a quorum. A machine is on the
// side that claims it, and has a vote for each of its ranks. Rank 0's machine breaks a tie.
std::vector<int> SurvivorAgreement::RivalsElsewhere() {
  const Topology& topology = context_.topology();
  std::vector<bool> ours(topology.machines());
  for (const int rank : Members()) ours[topology.MachineOf(rank)] = true;
  std::vector<int> others;
  for (const int rank : view_.gone) {
    if (!ours[topology.MachineOf(rank)]) others.push_back(rank);
  }
  const int margin = context_.size() - 2 * static_cast<int>(others.size());
  if (margin > 0 || (margin == 0 && ours[topology.MachineOf(0)])) return {};

  std::set<int> ended;
  std::vector<int> told;
  for (const int rank : others) {
    if (log_.HasGone(rank)) ended.insert(rank);
    if (log_.HasReceived(rank)) told.push_back(rank);
  }
  ReadNotes();
  if (outvoted_) return others;  // Which the next Observe acts on.
  for (const int rank : told) {
    if (positions_[rank].stage == Stage::kSilent) fenced_.insert(rank);
  }
  std::erase_if(others, [&](int rank) {
    return ended.contains(rank) || fenced_.contains(rank) ||
           positions_[rank].stage == Stage::kWithdrawn;
  });
  // Two sides without a quorum would wait for each other, so the one with higher ranks gives way.
  outvoted_ = std::ranges::any_of(
      others, [&, first = Members()[0]](int rank) { return rank < first && Excludes(rank); });
  return others;
}

// The machine's word holds a count of claims, over 1 + the last rank to make one. A rank that is a
// member in that rank's view has posted the view which it claimed for. So each claim's view
// contains the one before, and ranks that exclude each other can't both have claims.
absl::Status SurvivorAgreement::ClaimMachine() {
  uint64_t word = log_.machine_word().load();
  uint64_t claim = 0;
  do {
    ReadNotes();
    const auto last = static_cast<uint32_t>(word);
    if (last != 0 && Excludes(static_cast<int>(last) - 1)) return WithdrawAsExcluded();
    claim = ((word >> 32) + 1) << 32 | static_cast<uint64_t>(context_.rank() + 1);
  } while (!log_.machine_word().compare_exchange_strong(word, claim));
  return absl::OkStatus();
}

absl::Status SurvivorAgreement::WithdrawAsExcluded() {
  const RankNames& names = context_.names();
  return Withdraw(Failure{.kind = Failure::Kind::kAborted,
                          .ranks = names.Global({context_.rank()}),
                          .call = context_.calls(),
                          .text = names[context_.rank()] + " has been excluded from the group"}
                      .ToStatus());
}

absl::Status SurvivorAgreement::Withdraw(absl::Status reason) {
  if (withdrawal_.ok()) {
    withdrawal_ = std::move(reason);
    Post(Stage::kWithdrawn).IgnoreError();
  }
  return withdrawal_;
}

}  // namespace shoal
