#include "collectives/group/group_segment.h"

#include <linux/futex.h>
#include <sys/mman.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/fork.h"
#include "base/status.h"
#include "base/wire.h"
#include "ipc/endpoint.h"

namespace shoal::shm {
namespace {

struct ProcessName {
  Token token = Token::Random();
};

bool HasDied([[maybe_unused]] RankHeader& header) {
#ifdef __GLIBC__
  // Only the futex word is read, as a rank never writes to a peer's header.
  return (std::atomic_ref(header.exit_notice.__data.__lock).load() & FUTEX_OWNER_DIED) != 0;
#else
  return false;
#endif
}

// A memory as the machine's first rank makes it. Empty on the others.
struct Founding {
  absl::Status Offer(absl::StatusOr<std::shared_ptr<ipc::SharedMemory>> made) {
    SHOAL_ASSIGN_OR_RETURN(memory, std::move(made));
    SHOAL_ASSIGN_OR_RETURN(offer, ipc::FdExport::Create(memory->fd()));
    return absl::OkStatus();
  }
  Token id() const { return memory != nullptr ? memory->id() : Token(); }
  ipc::FdHandle handle() const { return offer != nullptr ? offer->handle() : ipc::FdHandle(); }

  std::shared_ptr<ipc::SharedMemory> memory;
  std::unique_ptr<ipc::FdExport> offer;
};

absl::StatusOr<std::string> Announce(int rank, size_t size, Founding& founding,
                                     const RecordMemory* record, Founding& record_founding) {
  if (size > kMaxRanks) {
    return absl::OutOfRangeError(absl::StrCat("a group may have at most ", kMaxRanks,
                                              " ranks on one machine, and this one has ", size));
  }
  if (rank == 0) {
    SHOAL_RETURN_IF_ERROR(
        founding.Offer(ipc::SharedMemory::Create("shoal-group", Layout(size).total_bytes())));
    if (record != nullptr) SHOAL_RETURN_IF_ERROR(record_founding.Offer(record->Create()));
  }
  return Encode(CoreShare::Claim::OfThisProcess(), founding.id(), founding.handle(),
                record_founding.id(), record_founding.handle());
}

}  // namespace

absl::StatusOr<std::unique_ptr<GroupSegment>> GroupSegment::Create(Rendezvous& rendezvous,
                                                                   absl::Span<const int> members,
                                                                   RecordMemory* record) {
  const int rank =
      static_cast<int>(std::ranges::find(members, rendezvous.rank()) - members.begin());
  const RankNames names = rendezvous.names().Subset(members);
  Founding founding;
  Founding record_founding;
  SHOAL_ASSIGN_OR_RETURN(
      const std::vector<std::string> announcements,
      rendezvous.AllGather(Announce(rank, members.size(), founding, record, record_founding)));

  std::unique_ptr<GroupSegment> segment;
  const auto attach = [&]() -> absl::StatusOr<std::string> {
    std::vector<CoreShare::Claim> claims(members.size());
    Token id;
    Token record_id;
    ipc::FdHandle handle;
    ipc::FdHandle record_handle;
    for (size_t index = members.size(); index-- > 0;) {  // The founder last.
      const int member = members[index];
      if (!Decode(announcements[member], claims[index], id, handle, record_id, record_handle)) {
        return absl::DataLossError(rendezvous.names()[member] + " wrote a damaged message");
      }
    }
    const Deadline deadline = Deadline::After(rendezvous.timeout());
    if (record != nullptr) {
      auto calls = ipc::SharedMemory::Attach(record_id, record_handle, deadline);
      if (!calls.ok()) return Annotate("attaching to the memory of " + names[0], calls.status());
      SHOAL_RETURN_IF_ERROR(record->Hold(*std::move(calls)));
    }
    auto memory = ipc::SharedMemory::Attach(id, handle, deadline);
    if (!memory.ok()) return Annotate("attaching to the memory of " + names[0], memory.status());
    const Layout layout(members.size());
    if ((*memory)->size() != layout.total_bytes()) {
      return absl::DataLossError(names[0] + " made memory of another size");
    }
    // Each rank reserves its own part, which places it on that rank's NUMA node.
    const size_t begin = rank == 0 ? 0 : layout.Region(rank);
    SHOAL_RETURN_IF_ERROR((*memory)->Reserve(begin, layout.RingAt(rank, 0) - begin));
    SHOAL_RETURN_IF_ERROR((*memory)->TakeLivenessLock(rank));
    segment.reset(
        new GroupSegment(rank, names, CoreShare(claims, rank), *memory, (*memory)->data()));
    return "";
  };
  SHOAL_RETURN_IF_ERROR(rendezvous.AllGather(attach()).status());
  return segment;
}

absl::StatusOr<std::unique_ptr<GroupSegment>> GroupSegment::CreatePrivate(RankNames name) {
  void* const base = mmap(nullptr, Layout(1).total_bytes(), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return ErrnoError("mapping a group's memory");
  return std::unique_ptr<GroupSegment>(
      new GroupSegment(0, std::move(name), CoreShare({CoreShare::Claim::OfThisProcess()}, 0),
                       nullptr, static_cast<std::byte*>(base)));
}

GroupSegment::GroupSegment(int rank, RankNames names, CoreShare cores,
                           std::shared_ptr<ipc::SharedMemory> memory, std::byte* base)
    : rank_(rank),
      names_(std::move(names)),
      layout_(size()),
      cores_(std::move(cores)),
      memory_(std::move(memory)),
      base_(base) {
  own_header().process = PerProcess<ProcessName>().token;
  own_header().cpu.store(-1, std::memory_order_relaxed);
}

GroupSegment::~GroupSegment() {
  own_header().left.store(1, std::memory_order_release);
  if (memory_ == nullptr) munmap(base_, layout_.total_bytes());
}

absl::Status GroupSegment::Reserve(size_t offset, size_t size) const {
  return memory_ != nullptr ? memory_->Reserve(offset, size) : absl::OkStatus();
}

bool GroupSegment::Alive(int rank) const {
  if (header(rank).process == own_header().process) return true;
  return !HasDied(header(rank)) && memory_->HeldByAnotherProcess(rank);
}

bool GroupSegment::KnownToBeGone(int rank) const {
  if (header(rank).left.load(std::memory_order_relaxed) != 0) return true;
  return header(rank).process != own_header().process && HasDied(header(rank));
}

// Where a sandbox has no robust futexes, the record lock is enough.
GroupSegment::ExitNotice::ExitNotice(GroupSegment& segment) {
  pthread_mutex_t* const mutex = &segment.own_header().exit_notice;
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  if (pthread_mutex_init(mutex, &attributes) == 0 && pthread_mutex_trylock(mutex) == 0)
    held_ = mutex;
  pthread_mutexattr_destroy(&attributes);
}

GroupSegment::ExitNotice::~ExitNotice() {
  if (held_ != nullptr) pthread_mutex_unlock(held_);
}

}  // namespace shoal::shm
