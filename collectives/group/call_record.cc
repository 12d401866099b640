#include "collectives/group/call_record.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/fork.h"
#include "base/thread.h"
#include "collectives/transfer.h"

namespace shoal {
namespace {

using record::State;

uint8_t KindOfThread() {
  struct Answer {
    ProcessStamp stamp;
    bool main = syscall(SYS_gettid) == getpid();
  };
  thread_local Answer answer;
  if (answer.stamp.inherited()) answer = {};
  return answer.main ? record::kMainThread : record::kOtherThread;
}

template <size_t kSize>
void SetText(record::Text<kSize>& field, absl::string_view text) {
  for (size_t i = 0; i < kSize; ++i) {
    field[i].store(i < text.size() ? text[i] : '\0', std::memory_order_relaxed);
  }
}

template <typename Entry>
Signature SignatureIn(const Entry& entry) {
  return std::bit_cast<Signature>(std::array{entry.signature[0].load(std::memory_order_relaxed),
                                             entry.signature[1].load(std::memory_order_relaxed),
                                             entry.signature[2].load(std::memory_order_relaxed)});
}

// Whether `guard` still has the value with which a reader began.
bool Unchanged(const std::atomic<uint64_t>& guard, uint64_t value) {
  std::atomic_thread_fence(std::memory_order_acquire);
  return value != 0 && guard.load(std::memory_order_relaxed) == value;
}

// An entry, as read at one moment.
struct RecordedCall {
  static std::optional<RecordedCall> In(const record::Entry& entry) {
    const RecordedCall call = {entry.number, SignatureIn(entry), entry.state,
                               entry.began,  entry.ended,        entry.after};
    return Unchanged(entry.number, call.number) ? std::optional(call) : std::nullopt;
  }

  std::string Name() const {
    if (IsMessage(signature.operation)) return Describe(signature);
    return absl::StrCat("call ", number, ", ", Describe(signature));
  }

  uint64_t number;
  Signature signature;
  State state;
  int64_t began;
  int64_t ended;
  uint64_t after;
};

// ", 38s earlier". Empty for a moment ago.
std::string HowLongAgo(int64_t time) {
  const auto age = std::chrono::floor<std::chrono::seconds>(Duration(record::Now() - time));
  return age.count() > 0 ? absl::StrCat(", ", FormatDuration(age), " earlier") : "";
}

}  // namespace

std::string Describe(const Signature& signature) {
  const Signature& s = signature;
  if (static_cast<int>(s.operation) >= kOperationCount) return "an unknown operation";
  const OperationTraits& traits = TraitsOf(s.operation);
  if ((s.flags & Signature::kRefused) != 0) return absl::StrCat(traits.name, "(bad arguments)");
  if (IsMessage(s.operation) && s.balance == kArrivalTag) return "monitored_barrier";
  if (s.operation == Operation::kBarrier || static_cast<int>(s.dtype) >= kDTypeCount) {
    return traits.name;
  }
  std::string text = absl::StrCat(traits.name, "(", s.longest / SizeOf(s.dtype), " x ",
                                  NameOf(s.dtype), traits.uniform() ? "" : " a rank");
  if (traits.reduces && static_cast<int>(s.op) < kReduceOpCount) {
    absl::StrAppend(&text, ", ", NameOf(s.op));
  }
  if (traits.rooted()) absl::StrAppend(&text, ", root ", s.root);
  if (IsMessage(s.operation)) {
    absl::StrAppend(&text, s.operation == Operation::kSend ? ", destination " : ", source ",
                    s.root < 0 ? "any" : absl::StrCat(s.root), ", tag ",
                    static_cast<int64_t>(s.balance));
  }
  return text + ")";
}

void CallRecord::Open(std::unique_ptr<RecordMemory> memory) {
  const std::lock_guard lock(mutex_);
  memory_ = std::move(memory);
  const int index = topology_.IndexOf(topology_.rank());
  own_ = &memory_->region(index);
  own_waits_ = memory_->waited_for(index);
  own_->joined = record::Now();
  own_->pid = getpid();
}

void CallRecord::Close() {
  std::vector<Duration> waited = waited_for();
  const std::lock_guard lock(mutex_);
  if (memory_ == nullptr) return;
  waited_for_ = std::move(waited);
  own_->flags |= record::kLeft;
  own_ = nullptr;
  own_waits_ = nullptr;
  memory_.reset();
}

void CallRecord::AddCollectiveWait(int rank, Duration duration) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  if (calls() == 0) return;  // Joining is no call.
  lasts_ = true;
  if (!topology_.IsNeighbour(rank)) {
    if (own_->remote_wait_call.load(kRelaxed) != calls() || duration > longest_remote_wait_) {
      longest_remote_wait_ = duration;
      own_->remote_wait_rank.store(rank, kRelaxed);
      own_->remote_wait_call.store(calls(), std::memory_order_release);
    }
  } else if (topology_.machines() > 1) {
    const record::RankRecord& neighbour = memory_->region(topology_.IndexOf(rank));
    if (neighbour.remote_wait_call == calls()) {
      rank = static_cast<int>(static_cast<uint64_t>(neighbour.remote_wait_rank) % topology_.size());
    }
  }
  awaited_ = rank;
  awaited_in_ = calls();
  own_waits_[rank].fetch_add(duration.count(), kRelaxed);
}

void CallRecord::NoteSleep() {
  Running().awaited.store(OnBackgroundThread() ? 0 : KindOfThread(), std::memory_order_relaxed);
}

void CallRecord::NoteSleep(record::Entry& message) {
  message.ended.store(record::Now(), std::memory_order_relaxed);
  message.awaited.store(KindOfThread(), std::memory_order_release);
}

void CallRecord::AddWaiters(int change) {
  Add(&record::RankRecord::waiters, KindOfThread() == record::kMainThread ? change << 16 : change);
}

record::Entry& CallRecord::WriteMessage(const Signature& message) {
  const auto taken = [](const record::Entry& entry) {
    return entry.state.load(std::memory_order_relaxed) == State::kRunning &&
           entry.number.load(std::memory_order_relaxed) != 0;
  };
  auto& entries = own_->messages;
  while (taken(entries[next_message_ % entries.size()])) ++next_message_;
  record::Entry& entry = entries[next_message_++ % entries.size()];
  const uint64_t number = own_->message_count.load(std::memory_order_relaxed) + 1;
  entry.after.store(calls(), std::memory_order_relaxed);
  Write(entry, number, message);
  own_->message_count.store(number, std::memory_order_release);
  return entry;
}

record::Entry* CallRecord::BeginMessage(const Signature& message) {
  if (listed_ >= kMostPosted) [[unlikely]] {
    ++own_->unlisted;
    return nullptr;
  }
  ++listed_;
  return &WriteMessage(message);
}

record::Entry* CallRecord::ListMessage(const Signature& message) {
  if (listed_ >= kMostListed) return nullptr;
  --own_->unlisted;
  ++listed_;
  return &WriteMessage(message);
}

void CallRecord::EndMessage(record::Entry* entry, int peer, bool ok) {
  if (entry == nullptr) [[unlikely]] {
    --own_->unlisted;
    return;
  }
  --listed_;
  // A receive from any rank now knows its source, which lies in the signature's first word.
  std::array<uint64_t, 3> words = {entry->signature[0].load(std::memory_order_relaxed)};
  auto message = std::bit_cast<Signature>(words);
  message.root = peer;
  words = std::bit_cast<std::array<uint64_t, 3>>(message);
  entry->signature[0].store(words[0], std::memory_order_relaxed);
  Finish(*entry, ok ? State::kDone : State::kFailed, record::Now());
}

void CallRecord::AddSentMessage(const Signature& message) {
  record::Entry& entry = WriteMessage(message);
  Finish(entry, State::kDone, entry.began.load(std::memory_order_relaxed));
}

absl::Status CallRecord::OpenForwarded() {
  const std::lock_guard lock(mutex_);
  if (memory_ == nullptr) return absl::OkStatus();
  return memory_->ReserveForwarded(topology_.IndexOf(topology_.rank()));
}

void CallRecord::AppendForwarded(const ForwardedCall& call) {
  const std::lock_guard lock(mutex_);
  if (memory_ == nullptr) return;
  const uint64_t position = own_->forwarded_count.load(std::memory_order_relaxed) + 1;
  record::ForwardedEntry& entry =
      memory_->forwarded(topology_.IndexOf(topology_.rank()))[position % record::kForwarded];
  Replace(entry, entry.position, call.signature);
  entry.number_and_flags.store(call.number << 8 | call.flags, std::memory_order_relaxed);
  entry.hash.store(call.hash, std::memory_order_relaxed);
  entry.position.store(position, std::memory_order_release);
  own_->forwarded_count.store(position, std::memory_order_release);
}

uint64_t CallRecord::ForwardedCount(int rank) const {
  const std::lock_guard lock(mutex_);
  const record::RankRecord* region = RegionOf(rank);
  return region == nullptr ? 0 : region->forwarded_count.load();
}

std::optional<ForwardedCall> CallRecord::ReadForwarded(int rank, uint64_t position) const {
  const std::lock_guard lock(mutex_);
  const record::RankRecord* region = RegionOf(rank);
  // Reading a ring that has no pages would allocate them.
  if (region == nullptr || region->forwarded_count < std::max<uint64_t>(position, 1)) {
    return std::nullopt;
  }
  const record::ForwardedEntry& entry =
      memory_->forwarded(topology_.IndexOf(rank))[position % record::kForwarded];
  const uint64_t packed = entry.number_and_flags;
  const ForwardedCall call = {SignatureIn(entry), packed >> 8, entry.hash,
                              static_cast<uint8_t>(packed)};
  return Unchanged(entry.position, position) ? std::optional(call) : std::nullopt;
}

void CallRecord::Add(std::atomic<uint32_t> record::RankRecord::* counter, int change) {
  const std::lock_guard lock(mutex_);
  if (memory_ == nullptr) return;
  std::atomic<uint32_t>& value = own_->*counter;
  value.store(value.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
}

void CallRecord::NoteLateRanks(absl::Span<const int> ranks) {
  const std::lock_guard lock(mutex_);
  if (memory_ == nullptr || (ranks.empty() && own_->late_count == 0)) return;
  for (size_t i = 0; i < std::min(ranks.size(), own_->late.size()); ++i) own_->late[i] = ranks[i];
  own_->late_count = ranks.size();
}

bool CallRecord::WaitsInTurn(int rank) const {
  const std::lock_guard lock(mutex_);
  const record::RankRecord* region = RegionOf(rank);
  return region != nullptr && region->collective_count == calls() && region->late_count > 0;
}

bool CallRecord::HeldUpByAnotherMachine(int rank) const {
  const std::lock_guard lock(mutex_);
  const record::RankRecord* region = RegionOf(rank);
  return region != nullptr && region->collective_count < calls() && region->late_count > 0 &&
         RegionOf(region->late[0]) == nullptr;
}

std::string CallRecord::NameLastCollective() const {
  const std::lock_guard lock(mutex_);
  if (memory_ == nullptr) return "";
  const auto call = RecordedCall::In(own_->collectives[calls() % record::kCollectives]);
  return call ? call->Name() : "";
}

std::vector<Duration> CallRecord::waited_for() const {
  const std::lock_guard lock(mutex_);
  std::vector<Duration> waited = waited_for_;
  for (int rank = 0; memory_ != nullptr && rank < topology_.size(); ++rank) {
    waited[rank] = Duration(own_waits_[rank].load(std::memory_order_relaxed));
  }
  return waited;
}

bool CallRecord::ClaimWarning(int64_t began, uint64_t collective) {
  const std::lock_guard lock(mutex_);
  if (memory_ == nullptr) return false;
  record::Header& header = memory_->header();
  if (collective != 0 && header.warned_of.exchange(collective) == collective) return false;
  int64_t last = header.warned_at;
  return last <= began && header.warned_at.compare_exchange_strong(last, record::Now());
}

void CallRecord::SetDescription(absl::string_view description) {
  const std::lock_guard lock(mutex_);
  if (memory_ != nullptr) SetText(own_->description, description);
}

void CallRecord::NoteFailure(absl::string_view text) const {
  const std::lock_guard lock(mutex_);
  if (memory_ != nullptr && own_->failure[0] == 0) SetText(own_->failure, text);
}

const record::RankRecord* CallRecord::RegionOf(int rank) const {
  if (memory_ == nullptr || rank < 0 || rank >= topology_.size() || !topology_.IsNeighbour(rank)) {
    return nullptr;
  }
  return &memory_->region(topology_.IndexOf(rank));
}

std::string CallRecord::LastCallOf(int rank) const {
  const std::lock_guard lock(mutex_);
  if (memory_ == nullptr) return "";
  const record::RankRecord* region = RegionOf(rank);
  if (region == nullptr) {
    // No rank can finish a collective that another has not begun.
    for (uint64_t number = calls(); number > 0 && number + record::kCollectives > calls();
         --number) {
      const auto call = RecordedCall::In(own_->collectives[number % record::kCollectives]);
      if (call && call->state == State::kDone) return "was last seen in " + call->Name();
    }
    return "";
  }
  std::optional<RecordedCall> last =
      RecordedCall::In(region->collectives[region->collective_count % record::kCollectives]);
  std::optional<RecordedCall> message;
  for (const record::Entry& entry : region->messages) {
    const std::optional<RecordedCall> call = RecordedCall::In(entry);
    if (call && (!message || call->number > message->number)) message = call;
  }
  if (message && (!last || message->after >= last->number)) last = message;

  const uint64_t count = region->forwarded_count;
  for (uint64_t position = count; position > 0 && position + record::kForwarded > count;
       --position) {
    const record::ForwardedEntry& entry =
        memory_->forwarded(topology_.IndexOf(rank))[position % record::kForwarded];
    const Signature signature = SignatureIn(entry);
    const int64_t began = entry.began;
    if ((entry.number_and_flags & ForwardedCall::kNoCall) != 0) continue;
    if (!Unchanged(entry.position, position) || (last && began < last->began)) break;
    return absl::StrCat("had last handed ", Describe(signature), " to NCCL", HowLongAgo(began));
  }
  if (!last) return "had made no call in this group";
  if (last->state == State::kDone) {
    return absl::StrCat("had last finished ", last->Name(), HowLongAgo(last->ended));
  }
  return absl::StrCat("had last begun ", last->Name(), HowLongAgo(last->began));
}

}  // namespace shoal
