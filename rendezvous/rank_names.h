#ifndef SHOAL_RENDEZVOUS_RANK_NAMES_H_
#define SHOAL_RENDEZVOUS_RANK_NAMES_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "base/deadline.h"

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

  // Who said what, a line for each different text: "\n  rank 0, rank 2: <text>".
  std::string Attribute(absl::Span<const std::string> texts) const;

 private:
  std::vector<std::string> names_;
  std::vector<int> global_ranks_;
};

// The failure of a wait for the `late` ranks to do `what`. `who` stands in for their names, and
// `advice` is a sentence.
absl::Status TimeoutError(const RankNames& names, absl::Span<const int> late, Duration timeout,
                          absl::string_view what, absl::string_view who = "",
                          absl::string_view advice = "If it is only slow, raise the timeout");

}  // namespace shoal

#endif  // SHOAL_RENDEZVOUS_RANK_NAMES_H_
