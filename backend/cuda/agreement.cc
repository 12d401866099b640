#include "backend/cuda/agreement.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "collectives/group/group_context.h"
#include "collectives/signature.h"

namespace shoal {
namespace {

constexpr int kLabelTag = 1;  // Staged data goes under 0.

template <typename T>
absl::StatusOr<std::vector<T>> GatherValues(ProcessGroup& host, const T& own, Duration timeout) {
  std::vector<T> all(host.size());
  Collective gather = AllGather(Buffer(&own, sizeof own, DType::kBytes),
                                Buffer(all.data(), all.size() * sizeof own, DType::kBytes));
  gather.timeout = timeout;
  SHOAL_RETURN_IF_ERROR(host.Run(gather));
  return all;
}

absl::Status Fail(ProcessGroup& host, const absl::Status& cause) {
  host.context().Abort(cause).IgnoreError();
  return cause;
}

std::string Describe(const std::array<uint64_t, 2>& label) {
  return absl::StrCat(label[0], " x ", NameOf(static_cast<DType>(label[1] % kDTypeCount)));
}

std::array<uint64_t, 2> LabelOf(const Message& message) {
  return {message.buffer.count, static_cast<uint64_t>(message.buffer.dtype)};
}

}  // namespace

absl::StatusOr<nccl::Fit> Agree(ProcessGroup& host, const Call& call) {
  struct Offer {
    Signature signature;
    uint64_t fit;
  };
  const Offer own = {Signature::Of(call),
                     call.refusal().ok() ? static_cast<uint64_t>(nccl::FitOf(call)) : 0};
  SHOAL_ASSIGN_OR_RETURN(const std::vector<Offer> offers, GatherValues(host, own, call.timeout()));
  Agreement agreement(own.signature);
  uint64_t fit = 0;
  for (const Offer& offer : offers) {
    agreement.Add(offer.signature);
    fit = std::max(fit, offer.fit);
  }
  if (agreement.refused_by_all()) return call.refusal();
  if (!agreement.reached()) {
    const auto run = [&](const Collective& gather) { return host.Run(gather); };
    return Fail(host, ExplainDisagreement(call, host.context().names(), run));
  }
  return static_cast<nccl::Fit>(fit);
}

absl::Status Agree(ProcessGroup& host, absl::Span<const Message> sends,
                   absl::Span<const Message> receives) {
  std::vector<std::array<uint64_t, 2>> labels(sends.size() + receives.size());
  std::vector<Work> works;
  for (const Message& send : sends) {
    works.push_back(host.Send(labels[works.size()] = LabelOf(send), send.peer, kLabelTag));
  }
  for (const Message& receive : receives) {
    works.push_back(host.Receive(labels[works.size()], receive.peer, kLabelTag));
  }
  absl::Status status;
  for (const Work& work : works) status.Update(work.Wait());
  SHOAL_RETURN_IF_ERROR(status);
  const RankNames& names = host.context().names();
  for (size_t i = 0; i < receives.size(); ++i) {
    const auto& sent = labels[sends.size() + i];
    if (sent == LabelOf(receives[i])) continue;
    return Fail(host, Failure{.kind = Failure::Kind::kDisagreement,
                              .ranks = names.Global({std::min(receives[i].peer, host.rank()),
                                                     std::max(receives[i].peer, host.rank())}),
                              .text = absl::StrCat(
                                  "the ranks disagree on a message: ", names[receives[i].peer],
                                  " sends ", Describe(sent), ", and ", names[host.rank()],
                                  " expects ", Describe(LabelOf(receives[i])))}
                          .ToStatus());
  }
  return absl::OkStatus();
}

}  // namespace shoal
