// Forks three ranks, which meet through a FileStore and run a few collectives.
//
//   tools/bazel.sh run //examples:fork_all_reduce

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

#include "backend/process_group.h"
#include "rendezvous/file_store.h"

namespace {

constexpr int kSize = 3;

absl::Status RunRank(const std::string& path, int rank) {
  const auto store = shoal::FileStore::Open(path, kSize);
  if (!store.ok()) return store.status();
  const auto joined = shoal::ProcessGroup::Create(**store, rank, kSize);
  if (!joined.ok()) return joined.status();
  shoal::ProcessGroup& group = **joined;

  // A started call goes on while this thread does other things.
  std::vector<float> gradients(1'000'000, static_cast<float>(rank + 1));
  const shoal::Work sum = group.Start(shoal::AllReduce(gradients));

  // A blocking call takes its turn after it.
  const pid_t own_pid = getpid();
  std::vector<pid_t> pids(kSize);
  absl::Status status = group.Run(shoal::AllGather({&own_pid, 1}, pids));
  status.Update(sum.Wait());
  if (!status.ok()) return status;

  if (gradients.back() != 1 + 2 + 3) return absl::InternalError("the sum is wrong");
  if (rank == 0) {
    std::cout << "processes " << pids[0] << ", " << pids[1] << " and " << pids[2] << " summed to "
              << gradients.back() << std::endl;
  }
  return absl::OkStatus();
}

}  // namespace

int main() {
  const std::string path =
      std::filesystem::temp_directory_path() / ("shoal-example-" + std::to_string(getpid()));
  for (int rank = 0; rank < kSize; ++rank) {
    if (fork() != 0) continue;
    const absl::Status status = RunRank(path, rank);
    if (!status.ok()) std::cerr << "rank " << rank << ": " << status << std::endl;
    return status.ok() ? 0 : 1;
  }
  int failures = 0;
  for (int status = 0; wait(&status) > 0;) failures += status != 0 ? 1 : 0;
  return failures;
}
