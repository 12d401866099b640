// The life of a backend. Its calls are in torch_calls.cc.

#include "backend/torch/torch_backend.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backend/torch/errors.h"
#include "backend/torch/exit.h"
#include "backend/torch/gloo_peers.h"
#include "backend/torch/stores.h"
#include "backend/torch/timeouts.h"
#include "backend/torch/torch_network.h"
#include "base/failure.h"
#include "base/fork.h"
#include "base/status.h"
#include "collectives/group/group_context.h"
#include "collectives/signature.h"

namespace shoal::torch_adapter {
namespace {

// Once one backend has stood in for Gloo, those that torch makes for that name all do.
constinit std::atomic<bool> stands_in_for_gloo{false};

}  // namespace

c10::intrusive_ptr<TorchBackend> TorchBackend::Create(Setup setup) {
  NoteJoin();
  setup.options->timeout = SafeForTorch(setup.options->timeout);
  std::shared_ptr<ProcessGroup> group = setup.reconfigurable ? Placeholder(setup) : Join(setup);
  if (setup.as_gloo) stands_in_for_gloo = true;
  return c10::make_intrusive<TorchBackend>(std::move(group), std::move(setup));
}

std::shared_ptr<ProcessGroup> TorchBackend::Join(const Setup& setup) {
  const Options& options = *setup.options;
  const std::vector<int> global_ranks(options.global_ranks_in_group.begin(),
                                      options.global_ranks_in_group.end());
  StoreFromTorch adapted(setup.store);
  StoreThatSpotsGloo watched(adapted, setup.size, global_ranks);
  auto joined = ProcessGroup::Create(
      setup.as_gloo ? static_cast<Store&>(watched) : adapted, setup.rank, setup.size,
      {.timeout = ToDuration(options.timeout),
       .global_ranks = global_ranks,
       .network = setup.one_machine_only ? nullptr : ConnectTorchGloo});
  ThrowIfGroupError(joined.status());
  std::shared_ptr<ProcessGroup> group = *std::move(joined);
  LeaveAtExit(group);
  return group;
}

bool TorchBackend::IsOrWraps(c10d::Backend& backend) {
  if (dynamic_cast<TorchBackend*>(&backend) != nullptr) return true;
  // The wrapper's header needs Gloo's, which torch does not ship. It passes on its backend's name.
  if (!absl::StrContains(typeid(backend).name(), "ProcessGroupWrapper")) return false;
  const std::string name = backend.getBackendName();
  return name == "shoal" || (name == "gloo" && stands_in_for_gloo);
}

TorchBackend::TorchBackend(std::shared_ptr<ProcessGroup> group, Setup setup)
    : Backend(setup.rank, setup.size),
      group_(std::move(group)),
      options_(std::move(setup.options)),
      nccl_(std::move(setup.nccl)),
      as_gloo_(setup.as_gloo),
      store_(setup.store),
      reconfigurable_(setup.reconfigurable) {
  init();
  Attach(setup.store);
}

void TorchBackend::Attach(const c10::intrusive_ptr<c10d::Store>& store) {
  origin_ = std::make_shared<WorkOrigin>(WorkOrigin{rank_, group_, as_gloo_});
  gpu_ = std::make_unique<GpuCalls>(*this, *group_, store, nccl_, abort_hooks_, as_gloo_);
}

TorchBackend::~TorchBackend() {
  if (stamp_.inherited()) std::ignore = gpu_.release();  // Its threads are the parent's.
}

std::map<int, double> TorchBackend::WaitedFor() const {
  std::map<int, double> seconds;
  if (stamp_.inherited()) return seconds;
  const GroupContext& context = group_->context();
  const std::vector<Duration> waits = context.record().waited_for();
  for (int rank = 0; rank < context.size(); ++rank) {
    if (rank == context.rank()) continue;
    seconds[context.names().Global({rank})[0]] = std::chrono::duration<double>(waits[rank]).count();
  }
  return seconds;
}

void TorchBackend::setTimeout(std::chrono::milliseconds timeout) {
  timeout = SafeForTorch(timeout);
  options_->timeout = timeout;
  group_->SetTimeout(ToDuration(timeout));
  if (!stamp_.inherited()) gpu_->SetTimeout(timeout);
}

c10d::ErrorType TorchBackend::getError() {
  const absl::Status failure = group_->failure();
  if (failure.ok()) return gpu_->GetError();
  const std::optional<Failure> cause = Failure::Of(failure);
  const bool timed_out =
      cause ? cause->kind == Failure::Kind::kTimeout : absl::IsDeadlineExceeded(failure);
  return timed_out ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

void TorchBackend::abort() {
  group_->Abort();
  if (!stamp_.inherited()) gpu_->Abort();
  reconfigurable_ ? Leave() : shutdown();
}

void TorchBackend::shutdown() {
  c10::intrusive_ptr<c10d::Store> released;
  if (!stamp_.inherited()) {
    const std::lock_guard lock(store_mutex_);
    released = std::move(store_);
  }
  Leave();
}

void TorchBackend::Leave() {
  if (!stamp_.inherited()) gpu_->Shutdown();
  group_->Shutdown();
  RethrowInterrupt();
}

c10::intrusive_ptr<c10d::Backend> TorchBackend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                      const std::vector<int>& ranks,
                                                      const c10::intrusive_ptr<Options>& options) {
  if (last_split_store_.lock() == store) return last_split_.lock();
  last_split_store_ = store;
  last_split_ = BackendPtr();
  const Options& wanted = *(options ? options : options_);
  const std::shared_ptr<TorchNccl> childs_nccl = nccl_ ? nccl_->With(options) : nullptr;
  // This needs the ranks that are left out too.
  BackendPtr split_nccl;
  if (const BackendPtr inner = ConnectedNccl(); inner && inner->supportsSplitting()) {
    const OptionsPtr for_nccl = childs_nccl->CopyOptions();
    for_nccl->timeout = SafeForTorch(wanted.timeout);
    for_nccl->group_name = wanted.group_name;
    for_nccl->group_desc = wanted.group_desc;
    split_nccl = inner->split(store, ranks, for_nccl);
    if (split_nccl) split_nccl->setGroupDesc(wanted.group_desc);
  }
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  const std::vector<uint64_t>& parent = options_->global_ranks_in_group;
  std::vector<uint64_t> global_ranks;
  global_ranks.reserve(ranks.size());
  uint64_t digest = 0;
  for (const int rank : ranks) {
    global_ranks.push_back(parent.empty() ? rank : parent.at(rank));
    digest = MixBits(digest + rank + 1);
  }
  // Torch's prefix depends on how many groups each rank is in, and so may differ between ranks.
  c10::intrusive_ptr<c10d::Store> meeting_place = store;
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
    meeting_place = c10::make_intrusive<c10d::PrefixStore>(
        absl::StrCat("shoal/", group_->context().run().ToHex(), "/", digest),
        prefixed->getUnderlyingNonPrefixStore());
  }
  auto own_options = c10::make_intrusive<OwnOptions>(getBackendName(), wanted.timeout);
  own_options->global_ranks_in_group = std::move(global_ranks);
  const c10::intrusive_ptr<TorchBackend> child =
      Create({meeting_place, static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()),
              std::move(own_options), childs_nccl, as_gloo_});
  if (split_nccl) child->gpu_->Adopt(std::move(split_nccl), *gpu_);
  last_split_ = BackendPtr(child);
  return child;
}

c10::intrusive_ptr<c10d::Backend> TorchBackend::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                      const c10::intrusive_ptr<Options>& options,
                                                      const int& rank, const int& size) {
  return Create(
      {store, rank, size,
       c10::make_intrusive<OwnOptions>(getBackendName(), (options ? options : options_)->timeout),
       nccl_, as_gloo_});
}

// NCCL needs batch_isend_irecv to coalesce. Programs for Gloo expect a Work for each message.
bool TorchBackend::supportsCoalescing() const { return nccl_ && nccl_->CudaInUse(); }

void TorchBackend::startCoalescing() {
  gpu_->StartCoalescing();
  const std::lock_guard lock(coalescing_mutex_);
  if (!coalesced_) coalesced_.emplace();
}

WorkPtr TorchBackend::endCoalescing() {
  for (WorkPtr& work : gpu_->EndCoalescing()) Track(std::move(work));
  const std::lock_guard lock(coalescing_mutex_);
  return JoinedWork::Of(origin_,
                        std::exchange(coalesced_, std::nullopt).value_or(std::vector<WorkPtr>()));
}

WorkPtr TorchBackend::Track(WorkPtr work) {
  const std::lock_guard lock(coalescing_mutex_);
  if (coalesced_) coalesced_->push_back(work);
  return work;
}

void TorchBackend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  const Duration timeout =
      options.timeout == c10d::kUnsetTimeout ? group_->timeout() : ToDuration(options.timeout);
  std::vector<int> late;
  const absl::Status status = group_->MonitoredBarrierWith(
      timeout, &late, as_gloo_ ? BarrierMonitor::kRankZero : BarrierMonitor::kEveryRank);
  if (late.empty()) return ThrowIfGroupError(status);
  // Programs, and torch's own tests, match these phrases of Gloo's.
  if (!wait_all_ranks) late.resize(1);
  std::string summary = absl::StrCat(wait_all_ranks ? "Ranks " : "Rank ", absl::StrJoin(late, ", "),
                                     " failed to pass monitoredBarrier");
  if (rank_ != 0) {
    absl::StrAppend(&summary, ". Rank ", rank_,
                    " successfully reached monitoredBarrier, but received errors while waiting for "
                    "send/recv from rank 0 and its other peers");
  } else if (timeout == Duration::zero()) {
    summary += ". Rank 0 timed out in monitoredBarrier at once";
  }
  ThrowIfGroupError(Annotate(summary, status));
}

}  // namespace shoal::torch_adapter
