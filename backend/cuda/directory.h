#ifndef SHOAL_BACKEND_CUDA_DIRECTORY_H_
#define SHOAL_BACKEND_CUDA_DIRECTORY_H_

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/group/group_context.h"
#include "rendezvous/store.h"

namespace shoal {

// Which ranks share a GPU, for a group whose ranks come to use one at different times, or never.
// Each writes its own to the store before it reads another's, so a pair can find out with no third
// rank, and a ring of pairs can't wait in a circle. Thread-safe.
class GpuDirectory {
 public:
  // `group` must outlive this.
  GpuDirectory(std::unique_ptr<Store> store, GroupContext& group);

  // Must come first. Only the first call counts. A rank without NCCL counts as sharing with all.
  absl::Status Publish(int gpu, bool has_nccl);

  // Whether NCCL can join this rank and `peer`, or all ranks. These wait until those have
  // published. An error has failed the group.
  absl::StatusOr<bool> Apart(int peer);
  absl::StatusOr<bool> AllApart();

 private:
  std::string KeyOf(int rank) const;
  absl::StatusOr<std::optional<std::string>> Find(int rank);
  absl::StatusOr<std::string> Await(int rank);
  absl::Status Fail(const absl::Status& cause);

  const std::unique_ptr<Store> store_;
  GroupContext& group_;
  std::mutex mutex_;
  std::vector<std::optional<std::string>> known_;
  std::optional<bool> all_apart_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_CUDA_DIRECTORY_H_
