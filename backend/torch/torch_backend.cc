// The life of a backend. Its calls are in torch_calls.cc.

#include "backend/torch/torch_backend.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backend/group_internals.h"
#include "backend/torch/errors.h"
#include "backend/torch/shared_tensor.h"
#include "backend/torch/stores.h"
#include "backend/torch/torch_network.h"
#include "base/fork.h"
#include "collectives/signature.h"

namespace shoal::torch_adapter {
namespace {

// What pending work gets, over all groups, when the process exits without destroying them.
constexpr Duration kExitGrace = std::chrono::seconds(2);

struct OpenGroups {
  std::mutex mutex;
  std::vector<std::weak_ptr<ProcessGroup>> groups;
};

}  // namespace

c10::intrusive_ptr<TorchBackend> TorchBackend::Create(const c10::intrusive_ptr<c10d::Store>& store,
                                                      int rank, int size,
                                                      std::chrono::milliseconds timeout,
                                                      const std::vector<int>& global_ranks,
                                                      std::shared_ptr<TorchNccl> nccl) {
  StoreFromTorch adapted(store);
  auto joined = ProcessGroup::Create(
      adapted, rank, size,
      {.timeout = ToDuration(timeout), .global_ranks = global_ranks, .network = ConnectTorchGloo});
  ThrowIfGroupError(joined.status());
  std::shared_ptr<ProcessGroup> group = *std::move(joined);
  {
    auto& open = PerProcess<OpenGroups>();
    const std::lock_guard lock(open.mutex);
    std::erase_if(open.groups, [](const auto& other) { return other.expired(); });
    open.groups.push_back(group);
  }
  auto options = c10::make_intrusive<OwnOptions>("shoal", timeout);
  options->global_ranks_in_group.assign(global_ranks.begin(), global_ranks.end());
  return c10::make_intrusive<TorchBackend>(std::move(group), std::move(options), store,
                                           std::move(nccl));
}

void TorchBackend::ShutDownAll() {
  const Deadline deadline = Deadline::After(kExitGrace);
  auto& open = PerProcess<OpenGroups>();
  const std::lock_guard lock(open.mutex);
  for (const auto& entry : open.groups) {
    if (const std::shared_ptr<ProcessGroup> group = entry.lock())
      group->Shutdown(deadline.Remaining());
  }
}

TorchBackend::TorchBackend(std::shared_ptr<ProcessGroup> group, c10::intrusive_ptr<Options> options,
                           const c10::intrusive_ptr<c10d::Store>& store,
                           std::shared_ptr<TorchNccl> nccl)
    : Backend(group->rank(), group->size()),
      group_(std::move(group)),
      options_(std::move(options)),
      nccl_(std::move(nccl)) {
  init();
  GpuCalls::NcclFactory make_own;
  if (nccl_) make_own = [this](const auto& own_store) { return nccl_->Make(own_store, *this); };
  const std::vector<uint64_t>& ranks = options_->global_ranks_in_group;
  gpu_ = std::make_unique<GpuCalls>(*group_, std::vector<int>(ranks.begin(), ranks.end()), store,
                                    std::move(make_own));
}

TorchBackend::~TorchBackend() {
  if (stamp_.inherited()) std::ignore = gpu_.release();  // Its threads are the parent's.
}

std::vector<Traffic> TorchBackend::traffic() const {
  std::vector<Traffic> rows = group_->traffic();
  std::ranges::copy(gpu_->traffic(), std::back_inserter(rows));
  return rows;
}

void TorchBackend::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  group_->SetTimeout(ToDuration(timeout));
  if (!stamp_.inherited()) gpu_->SetTimeout(timeout);
}

c10d::ErrorType TorchBackend::getError() {
  const absl::Status failure = group_->failure();
  if (failure.ok()) return gpu_->GetError();
  return absl::IsDeadlineExceeded(failure) ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

void TorchBackend::abort() {
  group_->Abort();
  if (!stamp_.inherited()) gpu_->Abort();
  shutdown();
}

void TorchBackend::shutdown() {
  if (!stamp_.inherited()) gpu_->Shutdown();
  group_->Shutdown();
  RethrowInterrupt();
}

c10::intrusive_ptr<c10d::Backend> TorchBackend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                      const std::vector<int>& ranks,
                                                      const c10::intrusive_ptr<Options>& options) {
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  const std::vector<uint64_t>& parent = options_->global_ranks_in_group;
  std::vector<int> global_ranks;
  global_ranks.reserve(ranks.size());
  uint64_t digest = 0;
  for (const int rank : ranks) {
    global_ranks.push_back(parent.empty() ? rank : static_cast<int>(parent.at(rank)));
    digest = MixBits(digest + rank + 1);
  }
  // Torch's prefix depends on how many groups each rank is in, and so may differ between ranks.
  c10::intrusive_ptr<c10d::Store> meeting_place = store;
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
    meeting_place = c10::make_intrusive<c10d::PrefixStore>(
        absl::StrCat("shoal/", GroupInternals::EngineOf(*group_).run().ToHex(), "/", digest),
        prefixed->getUnderlyingNonPrefixStore());
  }
  return Create(meeting_place, static_cast<int>(own - ranks.begin()),
                static_cast<int>(ranks.size()), (options ? options : options_)->timeout,
                global_ranks, nccl_);
}

at::Tensor TorchBackend::allocateTensor(int64_t size, at::TensorOptions options) {
  if (!options.device().is_cpu()) return at::empty({size}, options);
  return EmptyShared({size}, c10::typeMetaToScalarType(options.dtype()));
}

// NCCL needs batch_isend_irecv to coalesce. Programs for Gloo expect a Work for each message.
bool TorchBackend::supportsCoalescing() const { return nccl_ && nccl_->CudaInUse(); }

void TorchBackend::startCoalescing() {
  gpu_->StartCoalescing();
  const std::lock_guard lock(coalescing_mutex_);
  if (!coalesced_) coalesced_.emplace();
}

WorkPtr TorchBackend::endCoalescing() {
  Track(gpu_->EndCoalescing());
  const std::lock_guard lock(coalescing_mutex_);
  return JoinWorks(rank_, std::exchange(coalesced_, std::nullopt).value_or(std::vector<WorkPtr>()));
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
  const absl::Status status = group_->MonitoredBarrier(timeout, &late);
  if (late.empty()) return ThrowIfGroupError(status);
  // Programs, and torch's own tests, match these phrases of Gloo's.
  if (!wait_all_ranks) late.resize(1);
  std::string summary = absl::StrCat(wait_all_ranks ? "Ranks " : "Rank ", absl::StrJoin(late, ", "),
                                     " failed to pass monitoredBarrier. ");
  if (rank_ != 0) {
    absl::StrAppend(&summary, "Rank ", rank_,
                    " successfully reached monitoredBarrier, but received errors while waiting for "
                    "send/recv from rank 0 and its other peers. ");
  } else if (timeout == Duration::zero()) {
    summary += "Rank 0 timed out in monitoredBarrier at once. ";
  }
  ThrowIfGroupError({status.code(), absl::StrCat(summary, status.message())});
}

}  // namespace shoal::torch_adapter
