#include "backend/process_group.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "allocator/allocator.h"
#include "backend/engine.h"
#include "backend/reservation.h"
#include "backend/routing.h"
#include "backend/shrinker.h"
#include "base/status.h"

namespace shoal {
namespace {

// Enough for peers that are only a little behind, and too little to hold up an exit.
constexpr Duration kDestructorGrace = std::chrono::seconds(2);

// A Collective with copies of its lists, and a hold on those of its buffers that are Shoal's.
class HeldCollective {
 public:
  explicit HeldCollective(const Collective& collective)
      : collective_(collective),
        inputs_(collective.input.list.begin(), collective.input.list.end()),
        outputs_(collective.output.list.begin(), collective.output.list.end()) {
    collective_.input.list = inputs_;
    collective_.output.list = outputs_;
    for (const Parts* parts : {&collective.input, &collective.output}) {
      for (const Buffer& buffer : parts->buffers()) {
        if (auto block = Retain(buffer.data)) blocks_.push_back(std::move(block));
      }
    }
  }
  HeldCollective(const HeldCollective&) = delete;
  HeldCollective& operator=(const HeldCollective&) = delete;

  const Collective& get() const { return collective_; }

 private:
  Collective collective_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> outputs_;
  std::vector<std::shared_ptr<const void>> blocks_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ProcessGroup>> ProcessGroup::Create(Store& store, int rank, int size,
                                                                   const GroupOptions& options) {
  return CreateWith(store, rank, size, options, {});
}

absl::StatusOr<std::unique_ptr<ProcessGroup>> ProcessGroup::CreateWith(
    Store& store, int rank, int size, const GroupOptions& options, const JoinOverrides& overrides) {
  constexpr int kMaxSize = 1 << 16;
  if (size < 1 || size > kMaxSize || rank < 0 || rank >= size) {
    return absl::InvalidArgumentError(absl::StrCat("there is no rank ", rank, " in a group of ",
                                                   size, ", and a group has 1 to ", kMaxSize,
                                                   " ranks"));
  }
  if (!options.global_ranks.empty() && std::ssize(options.global_ranks) != size) {
    return absl::InvalidArgumentError("global_ranks must have one entry for each rank");
  }
  const RankNames names(size, options.global_ranks);
  absl::StatusOr<Joined> joined =
      Connect(store, rank, names, options.timeout, options.network, overrides);
  if (!joined.ok()) return Annotate("joining the group", joined.status());
  std::unique_ptr<ProcessGroup> group(
      new ProcessGroup(std::make_shared<Engine>(*std::move(joined)), rank, size));
  group->shrinker_ = std::make_unique<Shrinker>(group->context(), options.network, overrides);
  return group;
}

ProcessGroup::ProcessGroup(std::shared_ptr<Engine> engine, int rank, int size)
    : engine_(std::move(engine)), rank_(rank), size_(size) {}

ProcessGroup::~ProcessGroup() {
  if (stamp_.inherited()) {
    // Its threads and locks are the parent's, so the engine is kept for ever.
    [[maybe_unused]] const auto* abandoned = new std::shared_ptr<Engine>(std::move(engine_));
    std::ignore = shrinker_.release();
  }
  Shutdown(kDestructorGrace);
}

absl::Status ProcessGroup::Run(const Collective& collective) {
  return stamp_.inherited() ? InheritedGroupError() : engine_->Run(collective);
}

Work ProcessGroup::Start(const Collective& collective) {
  return StartBatch([held = std::make_shared<HeldCollective>(collective)](Runner run) {
    return run(held->get());
  });
}

absl::Status ProcessGroup::RunBatch(absl::FunctionRef<absl::Status(Runner)> batch) {
  return stamp_.inherited() ? InheritedGroupError() : engine_->Run(batch);
}

Work ProcessGroup::StartBatch(std::function<absl::Status(Runner)> batch) {
  return stamp_.inherited() ? Work::Finished(InheritedGroupError())
                            : engine_->Start(std::move(batch));
}

Work ProcessGroup::Send(Buffer buffer, int destination, int tag) {
  if (stamp_.inherited()) return Work::Finished(InheritedGroupError());
  return engine_->Post(Operation::kSend, buffer, destination, tag);
}

Work ProcessGroup::Receive(Buffer buffer, int source, int tag) {
  return ReceiveWith(buffer, source, tag, {});
}

Work ProcessGroup::ReceiveWith(Buffer buffer, int source, int tag, ReceiveOptions options) {
  if (stamp_.inherited()) return Work::Finished(InheritedGroupError());
  return engine_->Post(Operation::kReceive, buffer, source, tag, options.allow_shorter);
}

absl::Status ProcessGroup::MonitoredBarrier(Duration timeout, std::vector<int>* late) {
  return MonitoredBarrierWith(timeout, late, BarrierMonitor::kEveryRank);
}

absl::Status ProcessGroup::MonitoredBarrierWith(Duration timeout, std::vector<int>* late,
                                                BarrierMonitor monitor) {
  SHOAL_RETURN_IF_ERROR(Annotate("monitored_barrier", failure()));
  if (monitor == BarrierMonitor::kRankZero && rank_ != 0) timeout = this->timeout();
  // Every rank tells every other, so that each can name the late ones, even if rank 0 is one.
  const Deadline deadline = Deadline::After(timeout);
  std::vector<Work> announcements;
  std::vector<Work> arrivals;
  for (int peer = 0; peer < size_; ++peer) {
    announcements.push_back(engine_->Post(Operation::kSend, {}, peer, kArrivalTag));
    arrivals.push_back(engine_->Post(Operation::kReceive, {}, peer, kArrivalTag));
  }
  std::vector<int> missing;
  for (int peer = 0; peer < size_; ++peer) {
    if (!arrivals[peer].Wait(deadline.Remaining()).ok()) missing.push_back(peer);
  }
  if (missing.empty()) {
    for (const Work& announcement : announcements) SHOAL_RETURN_IF_ERROR(announcement.Wait());
    return absl::OkStatus();
  }
  engine_->Abort(TimeoutError(context().names(), missing, timeout, "reach a monitored barrier"));
  if (late != nullptr) *late = missing;
  return Annotate("monitored_barrier", failure());
}

std::vector<int> ProcessGroup::global_ranks() const {
  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  return context().names().Global(ranks);
}

absl::StatusOr<std::unique_ptr<ProcessGroup>> ProcessGroup::Shrink(absl::Span<const int> excluded) {
  if (stamp_.inherited()) return InheritedGroupError();
  const std::vector<int> members = global_ranks();
  std::vector<int> ranks;
  for (const int global : excluded) {
    const auto found = std::ranges::find(members, global);
    if (found == members.end()) {
      return absl::InvalidArgumentError(absl::StrCat("shrink: the group has no rank ", global));
    }
    ranks.push_back(static_cast<int>(found - members.begin()));
  }
  SHOAL_ASSIGN_OR_RETURN(Shrinker::Successor successor, shrinker_->Shrink(ranks, {}));
  Shutdown(Duration::zero());  // Pending work may need an excluded rank.
  return std::move(successor.group);
}

void ProcessGroup::Reserve(Reservation& reservation) {
  if (!stamp_.inherited()) reservation.Add({engine_, &engine_->sequencer()});
}

GroupContext& ProcessGroup::context() const { return engine_->context(); }

void ProcessGroup::SetDescription(absl::string_view description) {
  if (!stamp_.inherited()) context().set_description(std::string(description));
}

Duration ProcessGroup::timeout() const { return context().timeout(); }

void ProcessGroup::SetTimeout(Duration timeout) { context().set_timeout(timeout); }

void ProcessGroup::Abort(absl::string_view reason) {
  if (!stamp_.inherited()) engine_->Abort(absl::AbortedError(reason));
}

void ProcessGroup::Shutdown(Duration grace) {
  if (!stamp_.inherited()) engine_->Shutdown(Deadline::After(grace));
}

absl::Status ProcessGroup::failure() const {
  return stamp_.inherited() ? InheritedGroupError() : context().failure();
}

uint64_t ProcessGroup::calls() const { return context().calls(); }

std::vector<Traffic> ProcessGroup::traffic() const { return engine_->traffic().Read(); }

}  // namespace shoal
