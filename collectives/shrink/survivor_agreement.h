// How the survivors of a group agree on who is gone, and form one new group.
//
// A rank's *view* is the set of ranks that it takes for gone: those that it was told to exclude,
// those that have died, left or withdrawn, and those in the views of its *members*, which are all
// other ranks. A view only grows, and a rank posts each change. Then:
//
//   1. A rank waits until all its members have posted the view that it has.
//   2. It makes sure that ranks outside the view can't do the same among themselves. Within a
//      machine, a compare-and-swap picks one side. Between machines, the side needs a quorum.
//   3. The members form a group, through a store made of their notes, and each posts "built".
//   4. A rank commits to that group once all have built it, or once a member has committed.
//
// A change of view leads back to step 1. A rank keeps a group that it has built until it passes
// that step again, as until then a member may turn out to have committed. Afterwards none can: each
// has posted the new view, and so ignores the ranks that are not members.
//
// A timeout only ever ends a wait with an error. tests/model/shrink.pml models this.

#ifndef SHOAL_COLLECTIVES_SHRINK_SURVIVOR_AGREEMENT_H_
#define SHOAL_COLLECTIVES_SHRINK_SURVIVOR_AGREEMENT_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "base/deadline.h"
#include "collectives/group/group_context.h"
#include "collectives/shrink/broadcast_log.h"
#include "rendezvous/store.h"

namespace shoal {

// One rank's part. For one thread at a time. Ranks are those of the old group.
class SurvivorAgreement {
 public:
  // Drops what an earlier call has made, and joins the group of `members` through `store`.
  using Form = absl::FunctionRef<absl::Status(Store& store, absl::Span<const int> members)>;

  // `context` must outlive this.
  explicit SurvivorAgreement(GroupContext& context);

  // OK if what `form` made last is the one successor of the group, which the caller must then
  // leave. After an error it must drop that. It may then call again, and exclude more ranks.
  absl::Status Run(absl::Span<const int> excluded, Form form);

 private:
  class NoteStore;

  struct View {
    bool operator==(const View&) const = default;

    std::set<int> gone;
    uint32_t failed_attempts = 0;  // So that every attempt to form a group has a view of its own.
  };

  // The first byte of a note. All but kKey are a rank's stage, and come with its view.
  enum class Stage : uint8_t { kSilent, kProposed, kBuilt, kCommitted, kWithdrawn, kKey };

  struct FailedAttempt {
    size_t gone = 0;    // How many ranks its view had.
    std::string error;  // From EncodeError.
  };

  struct Position {
    Stage stage = Stage::kSilent;
    View view;
    FailedAttempt last_failed;
  };

  absl::Status Begin(absl::Span<const int> excluded);
  absl::Status Agree(Form form);
  absl::Status Attempt(Form form);

  // Returns when `awaited` gives no rank, when the view changes, or when a member has committed.
  // True for the first. An error names the ranks that have not done `what`.
  absl::StatusOr<bool> Await(absl::FunctionRef<std::vector<int>()> awaited, absl::string_view what,
                             absl::string_view advice);

  // Takes in what has happened, and posts the view if that has changed it.
  absl::Status Observe();
  std::vector<int> FindGoneRanks();
  void ReadNotes();
  absl::Status Adopt(View view);
  absl::Status Post(Stage stage);

  std::vector<int> Members() const;
  std::vector<int> MembersNotAt(Stage least) const;
  std::vector<int> RivalsElsewhere();
  absl::Status ClaimMachine();

  bool Excludes(int rank) const { return positions_[rank].view.gone.contains(context_.rank()); }
  absl::Status WithdrawAsExcluded();
  absl::Status Withdraw(absl::Status reason);

  GroupContext& context_;
  BroadcastLog log_;
  std::vector<Position> positions_;  // The last that each rank has posted.
  std::map<std::string, std::string> keys_;

  View view_;
  FailedAttempt last_failed_;
  uint32_t failed_before_ = 0;  // The attempts that had failed when this call began.
  std::optional<View> built_;   // Of the group that this rank holds.
  bool begun_ = false;
  bool outvoted_ = false;    // Whether a side that excludes this rank has won.
  bool committed_ = false;   // Whether a member has committed to `built_`.
  absl::Status withdrawal_;  // Why this rank takes part no more, or OK.

  std::set<int> fenced_;  // Ranks on other machines that will withdraw as soon as they begin.
  int last_watched_ = 0;
  Deadline next_watch_ = Deadline::After({});
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_SHRINK_SURVIVOR_AGREEMENT_H_
