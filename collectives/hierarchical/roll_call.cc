#include "collectives/hierarchical/roll_call.h"

#include <cstring>
#include <utility>
#include <vector>

#include "base/status.h"

namespace shoal::hierarchical {
namespace {

template <typename T>
T Load(Bytes array, size_t index) {
  T value;
  std::memcpy(&value, &array[index * sizeof value], sizeof value);
  return value;
}

}  // namespace

RollCall::RollCall(Links& links, Watch& watch, SplitReducer& reducer, size_t eager_bytes)
    : links_(links),
      watch_(watch),
      reducer_(reducer),
      topology_(links.topology()),
      eager_bytes_(eager_bytes) {
  for (Inbox& inbox : inboxes_) inbox.headers.resize(topology_.machines());
  if (topology_.leads()) Expect(inboxes_[0]);
}

Bytes RollCall::HeaderOf(Inbox& inbox, int machine) const {
  return inbox.headers[machine].Get(EntryBytes(machine) + eager_bytes_);
}

void RollCall::Expect(Inbox& inbox) {
  for (const int machine : topology_.others()) {
    inbox.parcels.push_back(links_.Receive(machine, Tag::kHeader, HeaderOf(inbox, machine)));
  }
}

absl::StatusOr<RollCall::Verdict> RollCall::Run(const Call& call) {
  const Extents extents = call.longest() > 0 ? Extents::Of(call) : Extents();
  Entry own = {Signature::Of(call, extents.empty() ? 0 : Signature::kPlaced),
               call.collective().reduction.factor};
  if (call.refusal().ok() && call.traits().reduces) reducer_.Begin(call);
  const Bytes header = HeaderOf(inboxes_[0], topology_.home());
  const Bytes entries = header.first(EntryBytes(topology_.home()));

  watch_.BeginRollCall();
  SHOAL_RETURN_IF_ERROR(
      links_.Locally(AllGather(BufferOf(BytesOf(own)), BufferOf(entries)), /*awaited=*/false));
  if (!topology_.leads()) watch_.EndRollCall();

  // Both are the same on all of a machine's ranks, and if the call is agreed, `eager` is on all.
  const Agreement local = AmongNeighbours(own.signature, entries);
  const bool eager = local.reached() && own.signature.operation == Operation::kAllReduce &&
                     call.longest() > 0 &&
                     reducer_.MostBytes(call.longest() / SizeOf(call.dtype())) <= eager_bytes_;
  same_memory_ = false;
  if (local.reached() && local.any(Signature::kPlaced)) {
    SHOAL_ASSIGN_OR_RETURN(same_memory_, CheckNeighboursOverlap(call, extents));
  }
  same_memory_ |= local.any(Signature::kCopiesOut);
  Bytes rows;
  if (eager) {
    const Bytes room = header.subspan(entries.size());
    SHOAL_ASSIGN_OR_RETURN(rows, reducer_.Collect(call.InputFor(call.rank()), room));
    Copy(rows, room.data());
  }

  const Bytes answer = answer_.Get(sizeof(Verdict) + (eager ? call.longest() : 0));
  const Bytes result = answer.subspan(sizeof(Verdict));
  if (topology_.leads()) {
    SHOAL_ASSIGN_OR_RETURN(Verdict verdict, Confer(own.signature, rows.size(), result));
    Copy(BytesOf(verdict), answer.data());
  }
  SHOAL_RETURN_IF_ERROR(links_.Locally(Broadcast(BufferOf(answer), 0)));
  const auto verdict = Load<Verdict>(answer, 0);
  if (verdict.kind == Verdict::kDone) Copy(result, call.OutputFrom(call.rank()).data());
  return verdict;
}

Agreement RollCall::AmongNeighbours(const Signature& own, Bytes entries) const {
  Agreement agreement(own);
  for (size_t i = 0; i < topology_.neighbours().size(); ++i) {
    Signature signature = Load<Entry>(entries, i).signature;
    signature.balance = 0;  // Which cancels out only over all machines.
    agreement.Add(signature);
  }
  return agreement;
}

// The steps within a machine pass blocks and copies, so they can't see this for themselves.
absl::StatusOr<bool> RollCall::CheckNeighboursOverlap(const Call& call, Extents own) {
  std::vector<Extents> all(topology_.neighbours().size());
  SHOAL_RETURN_IF_ERROR(links_.Locally(
      AllGather(BufferOf(BytesOf(own)), Buffer(all.data(), all.size() * sizeof own, DType::kBytes)),
      /*awaited=*/false));
  const absl::StatusOr<bool> shared = CheckOverlap(call, watch_.names(), [&](int rank) {
    return topology_.MachineOf(rank) == topology_.home() ? &all[topology_.IndexOf(rank)] : nullptr;
  });
  return shared.ok() ? shared : watch_.Fail(shared.status());
}

// `row_bytes` of this machine's rows are in its header, and `result` is empty unless they are.
absl::StatusOr<RollCall::Verdict> RollCall::Confer(const Signature& own, size_t row_bytes,
                                                   Bytes result) {
  const int home = topology_.home();
  Inbox& inbox = inboxes_[0];
  // Gloo announces a receive to its sender. Were that to reach a leader that has finished and
  // exited, the connection would be reset, and the last of its data lost. So it goes first.
  Expect(inboxes_[1]);
  const Bytes header = HeaderOf(inbox, home).first(EntryBytes(home) + row_bytes);
  for (const int machine : topology_.others()) {
    sends_.push_back(links_.Send(machine, Tag::kHeader, header));
  }
  SHOAL_RETURN_IF_ERROR(links_.AwaitMachines(inbox.parcels));
  watch_.EndRollCall();
  SHOAL_RETURN_IF_ERROR(links_.AwaitMachines(sends_));

  Agreement agreement(own);
  for (int rank = 0; rank < topology_.size(); ++rank) {
    const auto entry =
        Load<Entry>(HeaderOf(inbox, topology_.MachineOf(rank)), topology_.IndexOf(rank));
    agreement.Add(entry.signature);
    reducer_.SetFactor(rank, entry.factor);
  }
  Verdict verdict = {Verdict::kAgreed, agreement.longest()};
  if (!agreement.reached()) {
    verdict.kind = agreement.refused_by_all() ? Verdict::kRefusedByAll : Verdict::kDisagreed;
  } else if (!result.empty()) {
    reducer_.Finish([&](int machine) { return &HeaderOf(inbox, machine)[EntryBytes(machine)]; },
                    row_bytes / reducer_.Rows(home), result);
    verdict.kind = Verdict::kDone;
  } else if (verdict.longest == 0) {
    verdict.kind = Verdict::kDone;
  }
  std::swap(inboxes_[0], inboxes_[1]);
  return verdict;
}

void RollCall::Abandon() {
  for (Inbox& inbox : inboxes_) inbox.parcels.clear();
  sends_.clear();
}

}  // namespace shoal::hierarchical
