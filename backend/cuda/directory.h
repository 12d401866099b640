#ifndef SHOAL_BACKEND_CUDA_DIRECTORY_H_
#define SHOAL_BACKEND_CUDA_DIRECTORY_H_

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/gpu_index.h"
#include "collectives/group/group_context.h"
#include "rendezvous/store.h"

namespace shoal {

// Which ranks share a GPU, for a group whose ranks come to use one at different times, or never.
// Each writes its own to the store before it reads another's, so a pair can find out with no third
// rank, and a ring of pairs can't wait in a circle. Thread-safe. An error has failed the group.
class GpuDirectory {
 public:
  // `group` must outlive this, and `store` must live until Close. A rank without NCCL counts as
  // sharing with all.
  GpuDirectory(Store& store, GroupContext& group, bool has_nccl);

  // Tells the peers that this rank uses `gpu`. Only the first call counts.
  absl::Status Publish(int gpu);

  // Whether NCCL can join this rank and `peer`, or all ranks. These publish `gpu`, and wait until
  // those ranks have published too. Where ranks share a GPU, a `gpu` other than the one that was
  // published is an error: the job would otherwise go through the host for a stray first call.
  absl::StatusOr<bool> Apart(int gpu, int peer);
  absl::StatusOr<bool> AllApart(int gpu);

  // Lets go of the store. What has not been found out by then is an error.
  void Close();

 private:
  // Says once that two ranks share, `first` being the lower.
  void NoteSharing(int first, int second, const std::string& entry) const;
  absl::StatusOr<bool> Answer(bool apart, int gpu);
  std::string KeyOf(int rank) const;
  absl::StatusOr<std::optional<std::string>> Find(int rank);
  absl::StatusOr<std::string> Await(int rank);
  absl::Status Fail(const absl::Status& cause);

  GroupContext& group_;
  const bool has_nccl_;
  std::atomic<int> published_{kNoGpu};
  std::atomic<std::optional<bool>> all_apart_;
  std::vector<std::atomic<bool>> apart_from_;  // Spares later messages the lock.
  std::mutex mutex_;
  Store* store_;
  std::vector<std::optional<std::string>> known_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_DIRECTORY_H_
