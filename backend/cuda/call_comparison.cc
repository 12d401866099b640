#include "backend/cuda/call_comparison.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "backend/cuda/call_signer.h"
#include "base/failure.h"

namespace shoal {
namespace {

constexpr absl::string_view kLostCall =
    "The calls that differ came before these, and are no longer on record";

std::string DescribeForwarded(const Signature& signature) {
  std::string text = Describe(signature);
  if ((signature.flags & CallSigner::kUneven) != 0) text += ", at most: its parts are uneven";
  if ((signature.flags & CallSigner::kOnIpcKernel) != 0) text += ", on the IPC kernel";
  return text;
}

std::string DescribeMessage(absl::string_view verb, const Signature& message) {
  return absl::StrCat(verb, "(", message.longest / SizeOf(message.dtype), " x ",
                      NameOf(message.dtype), ")");
}

}  // namespace

int CallComparison::ComparerOf(int rank, const Signature& signature) {
  if (signature.operation == Operation::kSend) return signature.root;
  return signature.operation == Operation::kReceive ? rank : 0;
}

void CallComparison::Add(int rank, const ForwardedCall& call, Clock::time_point now) {
  const Signature& signature = call.signature;
  if (!IsMessage(signature.operation)) return AddCollective(rank, call, now);
  AddMessage(signature.operation == Operation::kSend ? rank : signature.root, call);
}

void CallComparison::AddCollective(int rank, const ForwardedCall& call, Clock::time_point now) {
  if ((call.flags & kUncompared) != 0) first_uncompared_ = std::min(first_uncompared_, call.number);
  if (call.number >= first_uncompared_) return;
  Row& row = rows_.try_emplace(call.number, Row{now}).first->second;
  row.calls.emplace_back(rank, call);
  row.balance += call.signature.balance;
  const bool complete = std::ssize(row.calls) == names_.size();
  if (call.hash != row.calls[0].second.hash || (complete && row.balance != 0)) {
    if (!first_different_) different_since_ = now;
    first_different_ = std::min(first_different_.value_or(call.number), call.number);
  }
  if (complete && !first_different_) rows_.erase(rows_.begin(), rows_.upper_bound(call.number));
}

void CallComparison::AddMessage(int sender, const ForwardedCall& call) {
  auto& [sends, receives, compared] = messages_[sender];
  compared &= (call.flags & kUncompared) == 0;
  if (compared) (call.signature.operation == Operation::kSend ? sends : receives).push_back(call);
  while (compared && !sends.empty() && !receives.empty()) {
    const ForwardedCall send = sends.front();
    const ForwardedCall receive = receives.front();
    if (send.number <= receive.number) sends.pop_front();
    if (receive.number <= send.number) receives.pop_front();
    if (send.number != receive.number) continue;
    // Lone and batched messages may have communicators of their own, and then pass each other.
    compared = (send.flags & kBatched) == (receive.flags & kBatched);
    if (!compared || send.hash == receive.hash) continue;
    compared = false;
    const Failure failure =
        Disagreement(names_, absl::StrCat("CUDA message ", send.number, " between them"),
                     {{sender, DescribeMessage("send", send.signature)},
                      {rank_, DescribeMessage("recv", receive.signature)}},
                     send.signature.longest == receive.signature.longest ? kLostCall : "");
    message_verdict_.Update(failure.ToStatus(absl::StatusCode::kDataLoss));
  }
}

absl::Status CallComparison::Verdict(Clock::time_point now) const {
  if (!first_different_) return message_verdict_;
  const Row& row = rows_.at(*first_different_);
  const bool ready =
      std::ssize(row.calls) == names_.size() || now - kListingWait >= different_since_;
  return ready ? Explain(*first_different_, row) : message_verdict_;
}

absl::Status CallComparison::Explain(uint64_t number, const Row& row) const {
  std::vector<RankReport> reports;
  std::vector<int> absent(names_.size());
  std::iota(absent.begin(), absent.end(), 0);
  bool alike = true;
  bool alike_so_far = true;
  for (const auto& [rank, call] : row.calls) {
    reports.push_back({rank, DescribeForwarded(call.signature)});
    absent[rank] = -1;
    alike &= DigestOf(call.signature) == DigestOf(row.calls[0].second.signature);
    alike_so_far &= call.hash == row.calls[0].second.hash;
  }
  std::ranges::sort(reports, {}, &RankReport::rank);
  std::erase(absent, -1);
  std::string advice =
      absent.empty() ? ""
                     : absl::StrCat("  ", names_.List(absent), ": has not come to this call\n");
  absl::StrAppend(&advice,
                  !alike ? kMakeTheSameCalls
                  : alike_so_far
                      ? "The sizes that the ranks send are not those that their peers expect"
                      : kLostCall);
  return Disagreement(names_, absl::StrCat("CUDA collective ", number), reports, advice)
      .ToStatus(absl::StatusCode::kDataLoss);
}

std::optional<CallComparison::Lag> CallComparison::FindLag() const {
  if (rows_.empty()) return std::nullopt;
  const auto& [number, row] = *rows_.begin();
  if (number >= first_uncompared_) return std::nullopt;
  std::vector<bool> there(names_.size());
  // A rank that is missing from this row but is in a later one has only outrun the record.
  for (const auto& [later, other] : rows_) {
    for (const auto& [rank, call] : other.calls) there[rank] = true;
  }
  std::vector<int> behind;
  for (int rank = 0; rank < names_.size(); ++rank) {
    if (!there[rank]) behind.push_back(rank);
  }
  if (behind.empty()) return std::nullopt;
  return Lag{number,
             absl::StrCat("CUDA collective ", number, ", ",
                          DescribeForwarded(row.calls[0].second.signature)),
             std::move(behind), row.begun};
}

}  // namespace shoal
