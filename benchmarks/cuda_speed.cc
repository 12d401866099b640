// Times the IPC kernel beside NCCL, in turns, with a rank on each GPU. On one GPU it has two ranks,
// which take time slices, and the peer is the staged route.   usage: cuda_speed GPUS BYTES...

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "allocator/allocator.h"
#include "backend/cuda/cuda_engine.h"
#include "benchmarks/forked_ranks.h"
#include "benchmarks/timing.h"
#include "rendezvous/file_store.h"
#include "stream/copy.h"

namespace shoal::benchmarks {
namespace {

constexpr int kRounds = 7;

void Check(const absl::Status& status) {
  if (!status.ok()) Require(false, status.ToString().c_str());
}

template <typename T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Microseconds a call on the slowest rank, with the host's share.
double TimeCalls(CudaEngine& engine, const Collective& collective, int calls) {
  const auto max = [&](double value) {
    Check(engine.host().Run(AllReduce({&value, 1}, ReduceOp::kMax)));
    return value;
  };
  const auto batch = [&] {
    for (int call = 0; call < calls; ++call) Check(engine.Run(collective));
    Check(engine.Synchronize());
  };
  return MeanMicroseconds(max, 1, batch) / calls;
}

void Compare(const std::array<CudaEngine*, 2>& engines, Operation operation, size_t bytes,
             int calls) {
  const int rank = engines[0]->host().rank();
  const int size = engines[0]->host().size();
  const Stream stream = CurrentStream(engines[0]->stream().gpu());
  const size_t count = bytes / sizeof(float);
  const bool gathers = operation == Operation::kAllGather;
  std::vector<float> result(gathers ? count * size : count);
  const BlockRef block = Checked(Allocate((size + 1) * bytes, Memory::OnGpu(stream.gpu())));
  const Buffer input(block->data, count, DType::kFloat32);
  const Buffer output(block->data + bytes, result.size(), DType::kFloat32);
  const Collective collective = gathers ? AllGather(input, output) : AllReduce(input, output);

  std::array<std::array<double, kRounds>, 2> times = {};
  for (int round = 0; round < kRounds; ++round) {
    for (int turn = 0; turn < 2; ++turn) {
      const int base = 2 * round + turn;
      Check(Copy(input.data, std::vector<float>(count, base + rank).data(), bytes, stream));
      times[turn][round] = TimeCalls(*engines[turn], collective, calls);
      Check(Copy(result.data(), output.data, output.bytes(), stream));
      Check(stream.Record().Synchronize(Deadline::Never()));
      for (size_t i = 0; i < result.size(); ++i) {
        const size_t expected = gathers ? base + i / count : size * (2 * base + size - 1) / 2;
        Require(result[i] == static_cast<float>(expected), "a result is wrong");
      }
    }
  }
  for (auto& rounds : times) std::ranges::sort(rounds);
  const double ipc = times[0][kRounds / 2];
  const double peer = times[1][kRounds / 2];
  if (rank == 0) {
    std::printf("%-10s %9zu %10.1f %10.1f %6.2f\n", NameOf(operation), bytes, ipc, peer,
                peer / ipc);
  }
}

int Main(std::span<char*> arguments) {
  Require(arguments.size() > 2, "usage: cuda_speed GPUS BYTES...");
  const int gpus = std::clamp(std::stoi(arguments[1]), 1, cuda_ipc::kMaxRanks);
  const int size = std::max(gpus, 2);
  const std::string path =
      std::filesystem::temp_directory_path() / ("shoal-speed-" + std::to_string(getpid()));
  return ForkRanks(size, [&](int rank) {
    const auto store = Checked(FileStore::Open(path, size));
    const auto join = [&](GpuRoutes::Wanted wanted) {
      return Checked(CudaEngine::Create(*store, rank, size, rank % gpus, {}, wanted));
    };
    const auto ipc = join({.nccl = false, .ipc = true});
    const auto peer = join({.nccl = true, .ipc = false});
    Require(ipc->has_ipc(), "the IPC route is refused");
    if (rank == 0) {
      std::printf("%d ranks, %d GPUs\n%-10s %9s %10s %10s %6s\n", size, gpus, "", "bytes",
                  "IPC, us", gpus > 1 ? "NCCL, us" : "staged, us", "ratio");
    }
    for (const Operation operation : {Operation::kAllReduce, Operation::kAllGather}) {
      for (const char* bytes : arguments.subspan(2)) {
        Compare({ipc.get(), peer.get()}, operation, std::stoull(bytes), gpus > 1 ? 200 : 10);
      }
    }
  });
}

}  // namespace
}  // namespace shoal::benchmarks

int main(int argc, char** argv) { return shoal::benchmarks::Main({argv, argv + argc}); }
