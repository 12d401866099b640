#include "collectives/hierarchical/signature_exchange.h"

#include <cstddef>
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

SignatureExchange::SignatureExchange(Links& links, SplitReducer& reducer, size_t eager_bytes)
    : links_(links), reducer_(reducer), topology_(links.topology()), eager_bytes_(eager_bytes) {
  for (Inbox& inbox : inboxes_) inbox.headers.resize(topology_.machines());
  if (topology_.leads()) Expect(inboxes_[0]);
}

Bytes SignatureExchange::HeaderOf(Inbox& inbox, int machine) const {
  return inbox.headers[machine].Get(EntryBytes(machine) + eager_bytes_);
}

void SignatureExchange::Expect(Inbox& inbox) {
  for (const int machine : topology_.others()) {
    inbox.requests.push_back(links_.Receive(machine, Tag::kHeader, HeaderOf(inbox, machine)));
  }
}

absl::StatusOr<SignatureExchange::Result> SignatureExchange::Run(const Call& call) {
  const Extents extents = call.longest() > 0 ? Extents::Of(call) : Extents();
  Entry own = {Signature::Of(call, extents.empty() ? 0 : Signature::kPlaced),
               call.collective().reduction.factor};
  if (call.refusal().ok() && call.traits().reduces) reducer_.Begin(call);
  const Bytes header = HeaderOf(inboxes_[0], topology_.home());
  const Bytes entries = header.first(EntryBytes(topology_.home()));

  links_.BeginNeedingAll();
  SHOAL_RETURN_IF_ERROR(
      links_.Locally(AllGather(BufferOf(BytesOf(own)), BufferOf(entries)), /*awaited=*/false));
  if (!topology_.leads()) links_.EndNeedingAll();
  const int last = links_.context().record().last_awaited();
  if (topology_.IsNeighbour(last)) {
    entries[topology_.IndexOf(last) * sizeof(Entry) + offsetof(Entry, signature.flags)] |=
        std::byte{Signature::kCameLast};
  }

  // Both are the same on all of a machine's ranks, and if the call is agreed, `eager` is on all.
  const Agreement local = AmongNeighbours(own.signature, entries);
  const bool eager = local.reached() && call.traits().reduces_to_all() && call.longest() > 0 &&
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

  const Bytes answer = answer_.Get(sizeof(Result) + (eager ? call.longest() : 0));
  const Bytes result = answer.subspan(sizeof(Result));
  if (topology_.leads()) {
    SHOAL_ASSIGN_OR_RETURN(Result outcome, ExchangeHeaders(own.signature, rows.size(), result));
    Copy(BytesOf(outcome), answer.data());
  }
  SHOAL_RETURN_IF_ERROR(links_.Locally(Broadcast(BufferOf(answer), 0)));
  const auto outcome = Load<Result>(answer, 0);
  if (outcome.kind == Result::kDone) Copy(result, call.OutputFrom(call.rank()).data());
  return outcome;
}

Agreement SignatureExchange::AmongNeighbours(const Signature& own, Bytes entries) const {
  Agreement agreement(own);
  for (size_t i = 0; i < topology_.neighbours().size(); ++i) {
    Signature signature = Load<Entry>(entries, i).signature;
    signature.balance = 0;  // Which cancels out only over all machines.
    agreement.Add(signature);
  }
  return agreement;
}

// The steps within a machine pass blocks and copies, so they can't see this for themselves.
absl::StatusOr<bool> SignatureExchange::CheckNeighboursOverlap(const Call& call, Extents own) {
  std::vector<Extents> all(topology_.neighbours().size());
  SHOAL_RETURN_IF_ERROR(links_.Locally(
      AllGather(BufferOf(BytesOf(own)), Buffer(all.data(), all.size() * sizeof own, DType::kBytes)),
      /*awaited=*/false));
  const absl::StatusOr<bool> shared = CheckOverlap(call, links_.context().names(), [&](int rank) {
    return topology_.IsNeighbour(rank) ? &all[topology_.IndexOf(rank)] : nullptr;
  });
  return shared.ok() ? shared : links_.context().Fail(shared.status());
}

// `row_bytes` of this machine's rows are in its header, and `result` is empty unless they are.
absl::StatusOr<SignatureExchange::Result> SignatureExchange::ExchangeHeaders(const Signature& own,
                                                                             size_t row_bytes,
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
  SHOAL_RETURN_IF_ERROR(links_.AwaitMachines(inbox.requests, [&](int leader) {
    const int machine = topology_.MachineOf(leader);
    for (const int rank : topology_.ranks(machine)) {
      const auto entry = Load<Entry>(HeaderOf(inbox, machine), topology_.IndexOf(rank));
      if ((entry.signature.flags & Signature::kCameLast) != 0) return rank;
    }
    return leader;
  }));
  links_.EndNeedingAll();
  SHOAL_RETURN_IF_ERROR(links_.AwaitMachines(sends_));

  Agreement agreement(own);
  for (int rank = 0; rank < topology_.size(); ++rank) {
    const auto entry =
        Load<Entry>(HeaderOf(inbox, topology_.MachineOf(rank)), topology_.IndexOf(rank));
    agreement.Add(entry.signature);
    reducer_.SetFactor(rank, entry.factor);
  }
  Result outcome = {Result::kAgreed, agreement.longest()};
  if (!agreement.reached()) {
    outcome.kind = agreement.refused_by_all() ? Result::kRefusedByAll : Result::kDisagreed;
  } else if (!result.empty()) {
    reducer_.Finish([&](int machine) { return &HeaderOf(inbox, machine)[EntryBytes(machine)]; },
                    row_bytes / reducer_.Rows(home), result);
    outcome.kind = Result::kDone;
  } else if (outcome.longest == 0) {
    outcome.kind = Result::kDone;
  }
  std::swap(inboxes_[0], inboxes_[1]);
  return outcome;
}

void SignatureExchange::Abandon() {
  for (Inbox& inbox : inboxes_) inbox.requests.clear();
  sends_.clear();
}

}  // namespace shoal::hierarchical
