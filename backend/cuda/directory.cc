#include "backend/cuda/directory.h"

#include <algorithm>
#include <set>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/wire.h"
#include "cuda/gpu.h"

namespace shoal {
namespace {

// In place of a GPU's UUID.
constexpr absl::string_view kNoNccl = "no NCCL";

}  // namespace

GpuDirectory::GpuDirectory(std::unique_ptr<Store> store, Engine& group)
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
  const Deadline deadline = Deadline::After(group_.timeout());
  absl::Status problem;
  for (Duration pause = std::chrono::microseconds(100);;
       pause = std::min(2 * pause, kWatchInterval)) {
    // Also after a problem: the rank may have published, and then left.
    const absl::StatusOr<std::optional<std::string>> entry = Find(rank);
    if (entry.ok() && entry->has_value()) return **entry;
    if (!problem.ok()) return Fail(problem);
    if (absl::Status interrupt = CheckInterrupt(); !interrupt.ok()) return Fail(interrupt);
    problem.Update(group_.failure());
    problem.Update(group_.PresenceOf(rank));
    problem.Update(entry.status());
    if (deadline.Expired()) {
      problem.Update(absl::DeadlineExceededError(
          absl::StrCat("timed out (the timeout is ", FormatDuration(group_.timeout()),
                       ") waiting for ", group_.names()[rank], " to pass a CUDA tensor")));
    }
    std::this_thread::sleep_for(pause);
  }
}

absl::Status GpuDirectory::Fail(const absl::Status& cause) {
  group_.Abort(cause);
  return cause;
}

}  // namespace shoal
