#include "backend/cuda/agreement.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/status.h"
#include "collectives/nccl/nccl_communicator.h"
#include "collectives/signature.h"

namespace shoal {
namespace {

// What a rank knows of its own arguments, beyond their signature.
enum Remark : uint8_t { kListed = 1, kTangled = 2, kUneven = 4 };

uint64_t RemarksOn(const Call& call) {
  if (!call.refusal().ok()) return 0;
  uint64_t remarks = nccl::Tangled(call) ? kTangled : 0;
  if (call.collective().input.listed || call.collective().output.listed) remarks |= kListed;
  for (int rank = 0; rank < call.size(); ++rank) {
    if (call.OutputFrom(rank).size() != call.longest()) remarks |= kUneven;
  }
  return remarks;
}

std::string DescribeLabel(const std::array<uint64_t, 2>& label) {
  return absl::StrCat(label[0], " x ", NameOf(static_cast<DType>(label[1] % kDTypeCount)));
}

std::array<uint64_t, 2> LabelOf(const Message& message) {
  return {message.buffer.count, static_cast<uint64_t>(message.buffer.dtype)};
}

}  // namespace

absl::StatusOr<Consensus> Agree(GroupContext& group, Communicator& host, const Call& call) {
  const auto run = [&](const Collective& gather) {
    return host.Run(Call(gather, call.rank(), call.size(), call.timeout())).status();
  };
  struct Offer {
    Signature signature;
    uint64_t remarks;
  };
  const Offer own = {Signature::Of(call), RemarksOn(call)};
  std::vector<Offer> offers(call.size());
  SHOAL_RETURN_IF_ERROR(
      run(AllGather(Buffer(&own, sizeof own, DType::kBytes),
                    Buffer(offers.data(), offers.size() * sizeof own, DType::kBytes))));
  Agreement agreement(own.signature);
  uint64_t remarks = 0;
  for (const Offer& offer : offers) {
    agreement.Add(offer.signature);
    remarks |= offer.remarks;
  }
  if (agreement.refused_by_all()) return call.refusal();
  if (!agreement.reached()) return group.Fail(ExplainDisagreement(call, group.names(), run));
  return Consensus{.agreed = {call, agreement.longest(), (remarks & kListed) != 0},
                   .facts = {.operation = call.collective().operation,
                             .dtype = call.dtype(),
                             .op = call.collective().reduction.op,
                             .part_bytes = (remarks & kUneven) != 0 ? 0 : agreement.longest(),
                             .nccl_lacks = call.traits().reduces && !nccl::CanReduce(call),
                             .tangled = (remarks & kTangled) != 0}};
}

absl::Status Agree(Engine& host, absl::Span<const Message> sends,
                   absl::Span<const Message> receives) {
  std::vector<std::array<uint64_t, 2>> labels(sends.size() + receives.size());
  std::vector<Work> works;
  const auto post = [&](Operation operation, const Message& message) {
    auto& label = labels[works.size()] = LabelOf(message);
    works.push_back(host.Post(operation, label, message.peer, Engine::kLabelTag));
  };
  for (const Message& send : sends) post(Operation::kSend, send);
  for (const Message& receive : receives) post(Operation::kReceive, receive);
  absl::Status status;
  for (const Work& work : works) status.Update(work.Wait());
  SHOAL_RETURN_IF_ERROR(status);
  GroupContext& group = host.context();
  for (size_t i = 0; i < receives.size(); ++i) {
    const auto& sent = labels[sends.size() + i];
    if (sent == LabelOf(receives[i])) continue;
    const RankReport send = {receives[i].peer, absl::StrCat("send(", DescribeLabel(sent), ")")};
    const RankReport receive = {group.rank(),
                                absl::StrCat("recv(", DescribeLabel(LabelOf(receives[i])), ")")};
    return group.Fail(Disagreement(group.names(), "a message", {send, receive}).ToStatus());
  }
  return absl::OkStatus();
}

}  // namespace shoal
