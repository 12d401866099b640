// What a rank says about a wait that drags on: to `shoal status`, and once to standard error.

#ifndef SHOAL_COLLECTIVES_GROUP_LONG_WAIT_H_
#define SHOAL_COLLECTIVES_GROUP_LONG_WAIT_H_

#include <string>
#include <vector>

#include "absl/types/span.h"
#include "base/deadline.h"
#include "collectives/group/group_context.h"
#include "collectives/signature.h"

namespace shoal {

// Lives for as long as the running collective sleeps in one wait.
class LongWait {
 public:
  explicit LongWait(GroupContext& context) : context_(context) { context.record().NoteSleep(); }
  LongWait(const LongWait&) = delete;
  LongWait& operator=(const LongWait&) = delete;
  ~LongWait() {
    if (noted_) context_.NoteLateRanks({});
  }

  // Until then the caller should allocate nothing, as the late rank may only be descheduled.
  bool is_long() const;

  // Publishes `late`. Once the wait has lasted SHOAL_WARN_AFTER, one of the machine's ranks that
  // pass `may_warn` warns. `machine` says that `late` are a machine's ranks, of which any may be
  // it.
  void NoteLateRanks(std::vector<int> late, bool may_warn = true, bool machine = false);

 private:
  GroupContext& context_;
  const Clock::time_point began_ = Clock::now();
  bool noted_ = false;
  bool warned_ = false;
};

// For a thread that has been blocked on `message`, or has waited for `late` in `call`. True once
// that is long enough for a warning, which these give unless a rank of the machine has given one
// meanwhile.
bool WarnOfWait(GroupContext& context, const std::string& call, absl::Span<const int> late,
                Duration waited);
bool WarnOfMessage(GroupContext& context, const Signature& message, Duration waited);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GROUP_LONG_WAIT_H_
