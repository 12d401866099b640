#ifndef SHOAL_RENDEZVOUS_RANK_NAMES_H_
#define SHOAL_RENDEZVOUS_RANK_NAMES_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "base/deadline.h"
#include "base/failure.h"

namespace shoal {

// What messages call the ranks of a group: by their ranks in the whole job, as users know them.
class RankNames {
 public:
  // `global_ranks` has an entry for each rank of the group, or none if the group is the job.
  explicit RankNames(int size, absl::Span<const int> global_ranks = {});

  // The names of `members`, numbered from 0.
  RankNames Subset(absl::Span<const int> members) const;

  int size() const { return static_cast<int>(names_.size()); }

  // "rank 5", or "rank 5 (number 1 in its group)".
  const std::string& operator[](int rank) const { return names_[rank]; }

  // The ranks in the whole job of `ranks`.
  std::vector<int> Global(absl::Span<const int> ranks) const;

  // "rank 1, rank 4". A long list is cut short, with a count of the rest.
  std::string List(absl::Span<const int> ranks) const;

 private:
  std::vector<std::string> names_;
  std::vector<int> global_ranks_;
};

inline constexpr absl::string_view kRaiseTheTimeout = "If it is only slow, raise the timeout";

// The failure of a wait for the `late` ranks to do `what`. `who` stands in for their names, and
// `advice` is a sentence.
absl::Status TimeoutError(const RankNames& names, absl::Span<const int> late, Duration timeout,
                          absl::string_view what, absl::string_view who = "",
                          absl::string_view advice = kRaiseTheTimeout);

// What one rank did, such as "all_reduce(4 x float32, SUM)".
struct RankReport {
  int rank;
  std::string text;
};

// The failure of ranks that differ in `subject`, which may be empty. It has a line for each
// different report, and then the `advice`. The ranks at fault are those outside a majority with the
// very same report, or all of them if the reports show no difference.
Failure Disagreement(const RankNames& names, absl::string_view subject,
                     absl::Span<const RankReport> reports, absl::string_view advice = "");

inline constexpr absl::string_view kMakeTheSameCalls =
    "Every rank must make the same calls, in the same order, with matching arguments";

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_RANK_NAMES_H_
