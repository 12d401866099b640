#include "backend/shrinker.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/status.h"

namespace shoal {
namespace {

constexpr const char* kAnnouncementKey = "announcement";

std::optional<int> PositionAmong(absl::Span<const int> members, int rank) {
  const auto found = std::ranges::find(members, rank);
  if (found == members.end()) return std::nullopt;
  return static_cast<int>(found - members.begin());
}

JoinOverrides OverridesFor(absl::Span<const int> members, JoinOverrides overrides) {
  for (const std::vector<int>& machine : std::exchange(overrides.machines, {})) {
    std::vector<int> kept;
    for (const int rank : machine) {
      if (const std::optional<int> position = PositionAmong(members, rank)) {
        kept.push_back(*position);
      }
    }
    if (!kept.empty()) overrides.machines.push_back(std::move(kept));
  }
  std::ranges::sort(overrides.machines);
  return overrides;
}

// The caller may exclude the ranks of an error next, and it knows only the old numbers.
absl::Status WithOldNumbers(const absl::Status& error, absl::Span<const int> global_ranks) {
  std::optional<Failure> failure = Failure::Of(error);
  // That this rank has been excluded comes with its old number, and the agreement reports it.
  const auto outside = [&](int rank) { return rank < 0 || rank >= std::ssize(global_ranks); };
  if (!failure || std::ranges::any_of(failure->ranks, outside)) return error;
  for (int& rank : failure->ranks) rank = global_ranks[rank];
  absl::StrAppend(&failure->text, " (with the ranks numbered as in the new group)");
  return failure->ToStatus(error.code());
}

}  // namespace

Shrinker::Shrinker(GroupContext& context, NetworkFactory network, JoinOverrides overrides)
    : context_(context), network_(network), overrides_(std::move(overrides)) {}

absl::StatusOr<Shrinker::Successor> Shrinker::Shrink(absl::Span<const int> excluded,
                                                     const Options& options) {
  for (const int rank : excluded) {
    if (rank < 0 || rank >= context_.size()) {
      return absl::InvalidArgumentError(absl::StrCat("shrink: the group has no rank ", rank));
    }
    if (rank == context_.rank()) {
      return absl::InvalidArgumentError("shrink: " + context_.names()[rank] +
                                        " is among the excluded ranks, which take no part");
    }
  }
  if (busy_.exchange(true)) {
    return absl::FailedPreconditionError("shrink: another call is shrinking the group");
  }
  const absl::Cleanup done = [this] { busy_.store(false); };
  if (!agreement_) agreement_.emplace(context_);

  Successor successor;
  const auto form = [&](Store& store, absl::Span<const int> members) -> absl::Status {
    successor = {};
    SHOAL_ASSIGN_OR_RETURN(successor, Join(store, members, options));
    return absl::OkStatus();
  };
  SHOAL_RETURN_IF_ERROR(Annotate("shrink", agreement_->Run(excluded, form)));
  return successor;
}

absl::StatusOr<Shrinker::Successor> Shrinker::Join(Store& store, absl::Span<const int> members,
                                                   const Options& options) const {
  const int rank = *PositionAmong(members, context_.rank());
  if (rank == 0 && options.announce) {
    SHOAL_ASSIGN_OR_RETURN(const std::string announcement, options.announce());
    SHOAL_RETURN_IF_ERROR(store.Set(kAnnouncementKey, announcement));
  }
  const std::vector<int> global_ranks = context_.names().Global(members);
  auto group = ProcessGroup::CreateWith(
      store, rank, static_cast<int>(members.size()),
      {.timeout = options.timeout.value_or(context_.timeout()),
       .global_ranks = options.renumber ? std::vector<int>() : global_ranks,
       .network = network_},
      OverridesFor(members, overrides_));
  if (!group.ok()) {
    return options.renumber ? WithOldNumbers(group.status(), global_ranks) : group.status();
  }
  // It has come ahead of the keys with which rank 0 joined.
  SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> announcement,
                         store.Find(kAnnouncementKey));
  return Successor{*std::move(group), announcement.value_or("")};
}

}  // namespace shoal
