#include "backend/cuda/directory.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/poll.h"
#include "base/status.h"
#include "base/wire.h"
#include "cuda/gpu.h"

namespace shoal {
namespace {

// In place of a GPU's UUID.
constexpr absl::string_view kNoNccl = "no NCCL";

}  // namespace

GpuDirectory::GpuDirectory(std::unique_ptr<Store> store, GroupContext& group)
    : store_(std::move(store)), group_(group), known_(group.names().size()) {}

absl::Status GpuDirectory::Publish(int gpu, bool has_nccl) {
  const std::lock_guard lock(mutex_);
  std::optional<std::string>& own = known_[group_.rank()];
  if (own) return absl::OkStatus();
  const absl::StatusOr<const cuda::Gpu*> found = cuda::Gpu::Get(gpu);
  if (!found.ok()) return Fail(found.status());
  std::string entry = has_nccl ? Encode((*found)->uuid()) : std::string(kNoNccl);
  if (const absl::Status set = store_->Set(KeyOf(group_.rank()), entry); !set.ok()) {
    return Fail(set);
  }
  own = std::move(entry);
  return absl::OkStatus();
}

absl::StatusOr<bool> GpuDirectory::Apart(int peer) {
  SHOAL_ASSIGN_OR_RETURN(const std::string own, Await(group_.rank()));
  SHOAL_ASSIGN_OR_RETURN(const std::string theirs, Await(peer));
  return own != kNoNccl && theirs != kNoNccl && own != theirs;
}

absl::StatusOr<bool> GpuDirectory::AllApart() {
  if (const std::lock_guard lock(mutex_); all_apart_) return *all_apart_;
  std::set<std::string> seen = {std::string(kNoNccl)};
  bool apart = true;
  for (int rank = 0; rank < group_.names().size() && apart; ++rank) {
    SHOAL_ASSIGN_OR_RETURN(std::string entry, Await(rank));
    apart = seen.insert(std::move(entry)).second;
  }
  const std::lock_guard lock(mutex_);
  all_apart_ = apart;
  return apart;
}

std::string GpuDirectory::KeyOf(int rank) const { return absl::StrCat("gpu/", rank); }

absl::StatusOr<std::optional<std::string>> GpuDirectory::Find(int rank) {
  const std::lock_guard lock(mutex_);
  if (!known_[rank]) {
    SHOAL_ASSIGN_OR_RETURN(known_[rank], store_->Find(KeyOf(rank)));
  }
  return known_[rank];
}

absl::StatusOr<std::string> GpuDirectory::Await(int rank) {
  std::optional<std::string> entry;
  const absl::StatusOr<bool> found =
      PollUntil(Deadline::After(group_.timeout()), [&]() -> absl::StatusOr<bool> {
        // First: the rank may have published, and then left.
        absl::Status problem = group_.failure();
        problem.Update(group_.CheckPresence(rank));
        const absl::StatusOr<std::optional<std::string>> stored = Find(rank);
        problem.Update(stored.status());
        entry = stored.value_or(std::nullopt);
        if (entry || problem.ok()) return entry.has_value();
        return problem;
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
