#include "rendezvous/rank_names.h"

#include <map>
#include <set>

#include "absl/strings/str_cat.h"

namespace shoal {
namespace {

constexpr size_t kLongestList = 32;

}  // namespace

RankNames::RankNames(int size, absl::Span<const int> global_ranks) {
  for (int rank = 0; rank < size; ++rank) {
    const int global = global_ranks.empty() ? rank : global_ranks[rank];
    global_ranks_.push_back(global);
    names_.push_back(absl::StrCat("rank ", global));
    if (global != rank) absl::StrAppend(&names_.back(), " (number ", rank, " in its group)");
  }
}

RankNames RankNames::Subset(absl::Span<const int> members) const {
  RankNames subset(0);
  for (const int member : members) subset.names_.push_back(names_[member]);
  subset.global_ranks_ = Global(members);
  return subset;
}

std::vector<int> RankNames::Global(absl::Span<const int> ranks) const {
  std::vector<int> global;
  for (const int rank : ranks) global.push_back(global_ranks_[rank]);
  return global;
}

std::string RankNames::List(absl::Span<const int> ranks) const {
  std::string list;
  for (const int rank : ranks.subspan(0, kLongestList)) {
    absl::StrAppend(&list, list.empty() ? "" : ", ", names_[rank]);
  }
  if (ranks.size() > kLongestList) {
    absl::StrAppend(&list, " and ", ranks.size() - kLongestList, " more");
  }
  return list;
}

absl::Status TimeoutError(const RankNames& names, absl::Span<const int> late, Duration timeout,
                          absl::string_view what, absl::string_view who, absl::string_view advice) {
  return Failure{
      .kind = Failure::Kind::kTimeout,
      .ranks = names.Global(late),
      .text = absl::StrCat("timed out (the timeout is ", FormatDuration(timeout), ") waiting for ",
                           who.empty() ? names.List(late) : who, " to ", what, ". ", advice)}
      .ToStatus();
}

Failure Disagreement(const RankNames& names, absl::string_view subject,
                     absl::Span<const RankReport> reports, absl::string_view advice) {
  std::map<absl::string_view, std::vector<int>> ranks_by_text;
  for (const auto& [rank, text] : reports) ranks_by_text[text].push_back(rank);
  std::string lines;
  std::set<int> odd;
  for (const auto& [rank, text] : reports) {
    const std::vector<int>& alike = ranks_by_text[text];
    if (rank == alike.front()) absl::StrAppend(&lines, "\n  ", names.List(alike), ": ", text);
    if (ranks_by_text.size() == 1 || 2 * alike.size() <= reports.size()) odd.insert(rank);
  }
  return {.kind = Failure::Kind::kDisagreement,
          .ranks = names.Global(std::vector(odd.begin(), odd.end())),
          .text = absl::StrCat("the ranks disagree", subject.empty() ? "" : " on ", subject, ":",
                               lines, advice.empty() ? "" : "\n", advice)};
}

}  // namespace shoal
