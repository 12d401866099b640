#include "backend/cuda/directory.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/poll.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/wire.h"
#include "collectives/group/long_wait.h"
#include "cuda/gpu.h"

namespace shoal {
namespace {

// In place of a GPU's UUID.
constexpr absl::string_view kNoNccl = "no NCCL";

// NCCL's own setting, by which it takes several ranks on one GPU.
bool NcclAllowsSharing() {
  const char* const value = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  return value != nullptr && std::atoi(value) != 0;
}

}  // namespace

GpuDirectory::GpuDirectory(Store& store, GroupContext& group, bool has_nccl)
    : group_(group),
      has_nccl_(has_nccl),
      apart_from_(group.size()),
      store_(&store),
      known_(group.size()) {}

absl::Status GpuDirectory::Publish(int gpu) {
  if (published_.load() != kNoGpu) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  std::optional<std::string>& own = known_[group_.rank()];
  if (own) return absl::OkStatus();
  if (store_ == nullptr) return DestroyedError();
  const absl::StatusOr<const cuda::Gpu*> found = cuda::Gpu::Get(gpu);
  if (!found.ok()) return Fail(found.status());
  std::string entry = has_nccl_ ? Encode((*found)->uuid(), NcclAllowsSharing() ? group_.rank() : -1)
                                : std::string(kNoNccl);
  if (const absl::Status set = store_->Set(KeyOf(group_.rank()), entry); !set.ok())
    return Fail(set);
  own = std::move(entry);
  published_.store(gpu);
  return absl::OkStatus();
}

absl::StatusOr<bool> GpuDirectory::Apart(int gpu, int peer) {
  if (apart_from_[peer].load() || all_apart_.load() == true) return true;
  SHOAL_RETURN_IF_ERROR(Publish(gpu));
  const int rank = group_.rank();
  SHOAL_ASSIGN_OR_RETURN(const std::string own, Await(rank));
  SHOAL_ASSIGN_OR_RETURN(const std::string theirs, Await(peer));
  const bool share = own == theirs && peer != rank;
  if (share) NoteSharing(std::min(rank, peer), std::max(rank, peer), own);
  apart_from_[peer].store(!share && own != kNoNccl && theirs != kNoNccl);
  return Answer(apart_from_[peer].load(), gpu);
}

absl::StatusOr<bool> GpuDirectory::AllApart(int gpu) {
  if (const std::optional<bool> apart = all_apart_.load()) return Answer(*apart, gpu);
  SHOAL_RETURN_IF_ERROR(Publish(gpu));
  std::map<std::string, int> users;
  bool apart = true;
  for (int rank = 0; rank < group_.size() && apart; ++rank) {
    SHOAL_ASSIGN_OR_RETURN(const std::string entry, Await(rank));
    const auto [user, first] = users.emplace(entry, rank);
    if (!first) NoteSharing(user->second, rank, entry);
    apart = first && entry != kNoNccl;
  }
  all_apart_.store(apart);
  return Answer(apart, gpu);
}

void GpuDirectory::Close() {
  const std::lock_guard lock(mutex_);
  store_ = nullptr;
}

void GpuDirectory::NoteSharing(int first, int second, const std::string& entry) const {
  if (first != group_.rank() || entry == kNoNccl) return;
  SayOnce(
      absl::StrCat(group_.names()[first], " and ", group_.names()[second],
                   " share a GPU, so NCCL can't join them, and CUDA tensors are copied through "
                   "the host. If each should have its own GPU, select that before the first call"));
}

absl::StatusOr<bool> GpuDirectory::Answer(bool apart, int gpu) {
  const int first = published_.load();
  if (apart || !has_nccl_ || gpu == first) return apart;
  return group_.Abort(absl::FailedPreconditionError(absl::StrCat(
      "this call is on GPU ", gpu, ", but the group's first was on GPU ", first,
      ", and found that ranks share a GPU. Select each rank's GPU (torch.cuda.set_device) before "
      "the group's first call on a CUDA tensor")));
}

// Stores keep the keys of earlier groups.
std::string GpuDirectory::KeyOf(int rank) const {
  return absl::StrCat("shoal/", group_.run().ToHex(), "/gpu/", rank);
}

absl::StatusOr<std::optional<std::string>> GpuDirectory::Find(int rank) {
  const std::lock_guard lock(mutex_);
  if (!known_[rank]) {
    if (store_ == nullptr) return DestroyedError();
    SHOAL_ASSIGN_OR_RETURN(known_[rank], store_->Find(KeyOf(rank)));
  }
  return known_[rank];
}

absl::StatusOr<std::string> GpuDirectory::Await(int rank) {
  std::optional<std::string> entry;
  const Clock::time_point began = Clock::now();
  bool warned = false;
  const absl::StatusOr<bool> found =
      PollUntil(Deadline::After(group_.timeout()), [&]() -> absl::StatusOr<bool> {
        // First: the rank may have published, and then left.
        absl::Status problem = group_.failure();
        problem.Update(group_.CheckPresence(rank));
        const absl::StatusOr<std::optional<std::string>> stored = Find(rank);
        problem.Update(stored.status());
        entry = stored.value_or(std::nullopt);
        if (entry) return true;
        SHOAL_RETURN_IF_ERROR(problem);
        warned = warned || WarnOfWait(group_, "its first call on a CUDA tensor", {rank},
                                      Clock::now() - began);
        return false;
      });
  if (entry) return *entry;
  return Fail(found.ok()
                  ? TimeoutError(group_.names(), {rank}, group_.timeout(), "pass a CUDA tensor")
                  : found.status());
}

absl::Status GpuDirectory::Fail(const absl::Status& cause) {
  group_.Abort(cause).IgnoreError();
  return cause;
}

}  // namespace shoal
