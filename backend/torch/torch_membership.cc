// How a backend's ranks change: torch's `shrink` and `reconfigure`.

#include <algorithm>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "backend/engine.h"
#include "backend/shrinker.h"
#include "backend/torch/errors.h"
#include "backend/torch/exit.h"
#include "backend/torch/stores.h"
#include "backend/torch/successor_store.h"
#include "backend/torch/timeouts.h"
#include "backend/torch/torch_backend.h"
#include "base/failure.h"
#include "collectives/group/failure_detector.h"
#include "collectives/group/group_context.h"

namespace shoal::torch_adapter {
namespace {

constexpr int kShrinkAbort = 1;  // Torch's SHRINK_ABORT.

// Ranks that this wakes can pass the error's ranks to `shrink_group`, like those of a death.
absl::Status ExclusionOf(const RankNames& names, absl::Span<const int> ranks) {
  return Failure{.kind = Failure::Kind::kAborted,
                 .ranks = names.Global(ranks),
                 .text = "the group is shrinking, to exclude " + names.List(ranks)}
      .ToStatus();
}

std::string HostOf(const GroupContext& context) {
  const std::shared_ptr<FailureDetector> detector = context.DetectorIfEntered();
  return detector != nullptr && context.topology().machines() > 1 ? detector->control().OwnHost()
                                                                  : "127.0.0.1";
}

}  // namespace

c10::intrusive_ptr<c10d::Store> TorchBackend::store() {
  ThrowIfGroupError(stamp_.inherited() ? InheritedGroupError() : absl::OkStatus());
  const std::lock_guard lock(store_mutex_);
  ThrowIfGroupError(store_ ? absl::OkStatus() : DestroyedError());
  return store_;
}

void TorchBackend::ShareFailure(const std::vector<TorchBackend*>& others,
                                const std::vector<int>& excluded, int flags) {
  if (stamp_.inherited()) return;
  const auto is_excluded = [&](int rank) { return std::ranges::count(excluded, rank) > 0; };
  absl::Status cause;
  if ((flags & kShrinkAbort) != 0) cause = ExclusionOf(group_->context().names(), excluded);
  for (const TorchBackend* other : others) {
    const absl::Status status = other->group_->failure();
    const std::optional<Failure> failure = Failure::Of(status);
    if (failure && std::ranges::all_of(failure->ranks, is_excluded)) cause = status;
  }
  for (const TorchBackend* other : others) {
    if (cause.ok() || other->stamp_.inherited()) continue;
    other->gpu_->watch().Close(
        /*finished=*/false);  // Or it would end this process for the failure.
    other->group_->context().Fail(cause).IgnoreError();
  }
}

void TorchBackend::FailPendingWork(const std::vector<int>& excluded) {
  if (stamp_.inherited()) return;
  const std::vector<int> members = group_->global_ranks();
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(members); ++rank) {
    if (std::ranges::count(excluded, members[rank]) > 0) ranks.push_back(rank);
  }
  if (ranks.empty() || !group_->engine().CancelReceivesAndLookForWork()) return;
  gpu_->Abort();
  group_->context().Fail(ExclusionOf(group_->context().names(), ranks)).IgnoreError();
}

c10::intrusive_ptr<c10d::Backend> TorchBackend::shrink(const std::vector<int64_t>& ranks, int flags,
                                                       const c10::intrusive_ptr<Options>& options) {
  SuccessorStore next_store(store());
  GroupContext& context = group_->context();
  std::vector<int> excluded;
  for (const int64_t rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < context.size(), "shoal: the group has no rank ", rank);
    excluded.push_back(static_cast<int>(rank));
  }
  if ((flags & kShrinkAbort) != 0) {
    context.Fail(ExclusionOf(context.names(), excluded)).IgnoreError();
  }
  if (!group_->failure().ok()) gpu_->Abort();  // NCCL's shutdown would wait for the dead.

  auto own_options = c10::make_intrusive<OwnOptions>(
      getBackendName(), SafeForTorch((options ? options : options_)->timeout));
  const bool whole_job = options_->global_ranks_in_group.empty();
  absl::StatusOr<Shrinker::Successor> successor = group_->shrinker().Shrink(
      excluded, {.renumber = whole_job,
                 .timeout = ToDuration(own_options->timeout),
                 .announce = [&] { return next_store.Announce(HostOf(context)); }});
  ThrowIfGroupError(successor.status());

  std::shared_ptr<ProcessGroup> group = std::move(successor->group);
  LeaveAtExit(group);
  if (group->size() + std::ssize(excluded) < context.size()) gpu_->Abort();
  FailPendingWork(context.names().Global(excluded));
  if (!whole_job) {
    const std::vector<int> global_ranks = group->global_ranks();
    own_options->global_ranks_in_group.assign(global_ranks.begin(), global_ranks.end());
  }
  Setup setup = {next_store.Open(successor->announcement, group->context().run()),
                 group->rank(),
                 group->size(),
                 std::move(own_options),
                 nccl_ ? nccl_->With(options) : nullptr,
                 as_gloo_};
  auto backend = c10::make_intrusive<TorchBackend>(std::move(group), std::move(setup));
  backend->shrunk_ = true;
  return backend;
}

std::shared_ptr<ProcessGroup> TorchBackend::Placeholder(const Setup& setup) {
  StoreFromTorch store(c10::make_intrusive<c10d::HashStore>());
  auto group = ProcessGroup::Create(store, 0, 1, {.global_ranks = {setup.rank}});
  ThrowIfGroupError(group.status());
  (*group)->Abort("the group was made with enable_reconfigure, and has yet to be reconfigured");
  return *std::move(group);
}

#if SHOAL_TORCH_FROM(14)

// Sorted handles are in the order of their ranks.
c10d::ReconfigureHandle TorchBackend::get_reconfigure_handle() const {
  return absl::StrFormat("shoal:%05d:%s", rank_, identity_.ToHex());
}

WorkPtr TorchBackend::reconfigure(const c10d::ReconfigureOptions& options) {
  TORCH_CHECK(!shrunk_,
              "shoal: a group that shrink_group has made can't be reconfigured, as no new process "
              "could find its store. Use reconfigure to remove ranks too");
  std::vector<std::string> handles = std::visit(
      [](const auto& given) { return std::vector<std::string>(given.begin(), given.end()); },
      options.handles);
  std::vector<std::string> sorted = handles;
  std::ranges::sort(sorted);
  if (!std::holds_alternative<std::vector<std::string>>(options.handles)) handles = sorted;
  for (const std::string& handle : handles) {
    TORCH_CHECK(absl::StartsWith(handle, "shoal:"), "shoal: \"", handle,
                "\" is not a reconfigure handle of Shoal's");
  }
  TORCH_CHECK(std::ranges::adjacent_find(sorted) == sorted.end(),
              "shoal: reconfigure handles must be unique");
  const auto own = std::ranges::find_if(
      handles, [this](const std::string& handle) { return handle.ends_with(identity_.ToHex()); });
  TORCH_CHECK(own != handles.end(), "shoal: this rank's handle is not part of the new group");
  TORCH_CHECK(used_uuids_.insert(options.uuid).second, "shoal: the uuid ", options.uuid,
              " was already used. Pass a new one to each reconfigure");

  // Until the new group has formed, the old one is as it was.
  const Setup setup = {
      c10::make_intrusive<c10d::PrefixStore>(absl::StrCat("reconfigure/", options.uuid), store()),
      static_cast<int>(own - handles.begin()),
      static_cast<int>(handles.size()),
      c10::make_intrusive<OwnOptions>(getBackendName(),
                                      options.timeout.value_or(options_->timeout)),
      nccl_,
      as_gloo_};
  std::shared_ptr<ProcessGroup> group = Join(setup);
  group->SetTimeout(ToDuration(options_->timeout));
  group->SetDescription(description_);

  gpu_->Abort();
  group_->Shutdown(Duration::zero());
  gpu_.reset();
  rank_ = setup.rank;
  size_ = setup.size;
  options_->global_ranks_in_group.clear();
  issued_.store(0, std::memory_order_relaxed);
  flight_log_ = {};
  group_ = std::move(group);
  Attach(setup.store);
  gpu_->watch().SpareProcess();
  if (serves_cuda_) ServeCuda();
  return JoinedWork::Of(origin_, {});
}

#endif

}  // namespace shoal::torch_adapter
