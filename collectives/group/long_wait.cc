#include "collectives/group/long_wait.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/settings.h"

namespace shoal {
namespace {

// A group exists only if the settings are valid.
Duration WarnAfter() { return Settings::OfThisProcess()->warn_after; }

void Warn(GroupContext& context, const std::string& call, const std::string& who,
          absl::Span<const int> late) {
  SayOnce(absl::StrCat(context.names()[context.rank()], " has waited ", FormatDuration(WarnAfter()),
                       " for ", who, " in ", call, context.LastCallsOf(late),
                       ". It goes on waiting, and `shoal status` shows more", context.InGroup()));
}

}  // namespace

bool LongWait::is_long() const {
  return Clock::now() - began_ >= std::min<Duration>(std::chrono::seconds(1), WarnAfter());
}

void LongWait::NoteLateRanks(std::vector<int> late, bool may_warn, bool machine) {
  noted_ = true;
  context_.NoteLateRanks(late);
  const Duration waited = Clock::now() - began_;
  if (warned_ || !may_warn || waited < WarnAfter() || context_.calls() == 0) return;
  // A leader that waits for another machine is not the one to name.
  CallRecord& record = context_.record();
  std::erase_if(late, [&](int rank) { return record.WaitsInTurn(rank); });
  if (late.empty()) return;
  warned_ = true;
  if (!record.ClaimWarning(record::Now() - waited.count(), context_.calls())) return;
  machine &= late.size() > 1;
  Warn(context_, record.NameLastCollective(),
       absl::StrCat(machine ? "the machine of " : "", context_.names().List(late)),
       machine ? absl::Span<const int>() : late);
}

bool WarnOfWait(GroupContext& context, const std::string& call, absl::Span<const int> late,
                Duration waited) {
  if (waited < WarnAfter()) return false;
  if (!context.record().ClaimWarning(record::Now() - waited.count(), 0)) return true;
  Warn(context, call, late.empty() ? "any rank" : context.names().List(late), late);
  return true;
}

bool WarnOfMessage(GroupContext& context, const Signature& message, Duration waited) {
  const int peer = message.root;
  return waited >= WarnAfter() && WarnOfWait(context, Describe(message),
                                             absl::MakeConstSpan(&peer, peer < 0 ? 0 : 1), waited);
}

}  // namespace shoal
