#include "collectives/shm/arena.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/cpus.h"
#include "base/fork.h"
#include "base/status.h"
#include "base/wire.h"
#include "ipc/endpoint.h"

namespace shoal::shm {
namespace {

struct ProcessName {
  Token token = Token::Random();
};

// The memory as the machine's first rank makes it. Empty on the others.
struct Founding {
  std::shared_ptr<ipc::SharedMemory> memory;
  std::unique_ptr<ipc::Offer> offer;
};

absl::StatusOr<std::string> Announce(int rank, size_t size, Founding& founding) {
  if (size > kMaxRanks) {
    return absl::OutOfRangeError(absl::StrCat("a group may have at most ", kMaxRanks,
                                              " ranks on one machine, and this one has ", size));
  }
  const CpuAllowance cpus = CpuAllowance::OfThisProcess();
  if (rank != 0) return Encode(cpus, Token(), ipc::Voucher());
  SHOAL_ASSIGN_OR_RETURN(founding.memory,
                         ipc::SharedMemory::Create("shoal-group", Layout(size).total_bytes()));
  SHOAL_ASSIGN_OR_RETURN(founding.offer, ipc::Offer::Create(founding.memory->fd()));
  return Encode(cpus, founding.memory->id(), founding.offer->voucher());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Arena>> Arena::Create(Rendezvous& rendezvous,
                                                     absl::Span<const int> members) {
  const int rank =
      static_cast<int>(std::ranges::find(members, rendezvous.rank()) - members.begin());
  const RankNames names = rendezvous.names().Subset(members);
  Founding founding;
  SHOAL_ASSIGN_OR_RETURN(const std::vector<std::string> announcements,
                         rendezvous.AllGather(Announce(rank, members.size(), founding)));

  std::unique_ptr<Arena> arena;
  const auto attach = [&]() -> absl::StatusOr<std::string> {
    CpuAllowance cpus;
    Token id;
    ipc::Voucher voucher;
    for (auto member = members.rbegin(); member != members.rend(); ++member) {  // The founder last.
      CpuAllowance theirs;
      if (!Decode(announcements[*member], theirs, id, voucher)) {
        return absl::DataLossError(rendezvous.names()[*member] + " wrote a damaged message");
      }
      cpus.Merge(theirs);
    }
    auto memory = ipc::SharedMemory::Attach(id, voucher, Deadline::After(rendezvous.timeout()));
    if (!memory.ok()) return Annotate("attaching to the memory of " + names[0], memory.status());
    const Layout layout(members.size());
    if ((*memory)->size() != layout.total_bytes()) {
      return absl::DataLossError(names[0] + " made memory of another size");
    }
    // Each rank reserves its own part, which places it on that rank's NUMA node.
    const size_t begin = rank == 0 ? 0 : layout.Region(rank);
    SHOAL_RETURN_IF_ERROR((*memory)->Reserve(begin, layout.RingAt(rank, 0) - begin));
    SHOAL_RETURN_IF_ERROR((*memory)->TakeSeat(rank));
    arena.reset(new Arena(rank, names, members.size() > cpus.cores(), *std::move(memory)));
    return "";
  };
  SHOAL_RETURN_IF_ERROR(rendezvous.AllGather(attach()).status());
  return arena;
}

Arena::Arena(int rank, RankNames names, bool crowded, std::shared_ptr<ipc::SharedMemory> memory)
    : rank_(rank),
      names_(std::move(names)),
      layout_(size()),
      crowded_(crowded),
      memory_(std::move(memory)),
      base_(memory_->data()) {
  header(rank_).process = PerProcess<ProcessName>().token;
  header(rank_).cpu.store(-1, std::memory_order_relaxed);
}

Arena::~Arena() { header(rank_).left.store(1, std::memory_order_release); }

absl::Status Arena::failure() const {
  const uint32_t failed_by = group().failed_by.load(std::memory_order_acquire);
  if (failed_by == 0) return absl::OkStatus();
  const RankHeader& author = header(static_cast<int>((failed_by - 1) % size()));
  const size_t length = std::min<size_t>(author.failure_size, author.failure_text.size());
  return {static_cast<absl::StatusCode>(std::max(author.failure_code, 1U)),
          absl::string_view(author.failure_text.data(), length)};
}

absl::Status Arena::Fail(const absl::Status& cause) {
  const std::lock_guard lock(failure_mutex_);
  if (failed()) return failure();
  // The text first, in this rank's own header: dying halfway then leaves nothing half-written.
  RankHeader& own = header(rank_);
  own.failure_code = static_cast<uint32_t>(cause.code());
  own.failure_size = cause.message().copy(own.failure_text.data(), own.failure_text.size());
  uint32_t none = 0;
  if (group().failed_by.compare_exchange_strong(none, rank_ + 1)) {
    for (Bell& bell : group().step_bells) bell.Ring();
    for (int rank = 0; rank < size(); ++rank) header(rank).mail_bell.Wake();
  }
  return failure();
}

Arena::Presence Arena::PresenceOf(int rank) const {
  // The seat first: a rank that leaves sets its flag, and then gives up its seat.
  const bool seated =
      header(rank).process == header(rank_).process || memory_->HeldByAnotherProcess(rank);
  if (header(rank).left.load(std::memory_order_acquire) != 0) return Presence::kLeft;
  return seated ? Presence::kHere : Presence::kDead;
}

absl::Status Arena::AbsenceError(int rank) const {
  return absl::UnavailableError(absl::StrCat(
      names_[rank],
      PresenceOf(rank) == Presence::kLeft ? " has exited or destroyed the group" : " has died",
      " while others still need it. Look for the cause in its output"));
}

absl::Status Arena::TimeoutError(Duration timeout, absl::string_view late,
                                 absl::string_view what) const {
  return absl::DeadlineExceededError(
      absl::StrCat("timed out (the timeout is ", FormatDuration(timeout), ") waiting for ", late,
                   " to ", what, ". If it is only slow, raise the timeout"));
}

}  // namespace shoal::shm
