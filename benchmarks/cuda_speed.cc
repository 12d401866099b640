// Times the IPC kernel beside NCCL, in turns, with a rank on each GPU. NCCL is called directly, on
// a blocking communicator, as torch calls it. On one GPU there are two ranks, which take time
// slices, and the peer is the staged route unless NCCL_MULTI_RANK_GPU_ENABLE=1 lets NCCL join them.
//
//   usage: cuda_speed GPUS BYTES...

#include <algorithm>
#include <array>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "allocator/allocator.h"
#include "backend/cuda/cuda_engine.h"
#include "benchmarks/forked_ranks.h"
#include "benchmarks/timing.h"
#include "collectives/nccl/library.h"
#include "cuda/gpu.h"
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

// Queues a collective on the current stream, or has that wait for it.
using Contestant = std::function<void(const Collective&)>;

Contestant OnEngine(ProcessGroup& host, CudaEngine& engine, const Stream& stream) {
  return [&host, &engine, stream](const Collective& collective) {
    Check(host.RunBatch([&](ProcessGroup::Runner run) {
      return stream.Wait(Checked(engine.Start(run, collective, stream)), Deadline::Never());
    }));
  };
}

// The communicator lasts until the process ends.
Contestant OnNccl(ProcessGroup& host, const Stream& stream) {
  const nccl::Functions library = Checked(nccl::Load());
  const cuda::Gpu* const gpu = Checked(cuda::Gpu::Get(stream.gpu()));
  const auto call = [library, gpu](auto function, auto... arguments) {
    Check(gpu->Within([&] {
      const int code = function(arguments...);
      return code == 0 ? absl::OkStatus() : absl::InternalError(library.ncclGetErrorString(code));
    }));
  };
  nccl::UniqueId id = {};
  if (host.rank() == 0) call(library.ncclGetUniqueId, &id);
  Check(host.Run(Broadcast(id, 0)));
  nccl::Config config = {.blocking = 1};
  ncclComm* comm = nullptr;
  call(library.ncclCommInitRankConfig, &comm, host.size(), id, host.rank(), &config);
  return [=, handle = stream.cuda_handle()](const Collective& collective) {
    const Buffer& input = collective.input.whole;
    std::byte* const output = collective.output.whole.data;
    if (collective.operation == Operation::kAllGather) {
      call(library.ncclAllGather, input.data, output, input.count, nccl::kFloat32, comm, handle);
    } else {
      call(library.ncclAllReduce, input.data, output, input.count, nccl::kFloat32, nccl::kSum, comm,
           handle);
    }
  };
}

// Microseconds a call on the slowest rank, with the host's share.
double TimeCalls(ProcessGroup& host, const Stream& stream, const Contestant& contestant,
                 const Collective& collective, int calls) {
  const auto max = [&](double value) {
    Check(host.Run(AllReduce({&value, 1}, ReduceOp::kMax)));
    return value;
  };
  const auto batch = [&] {
    for (int call = 0; call < calls; ++call) contestant(collective);
    Check(stream.Record().Synchronize(Deadline::Never()));
  };
  return MeanMicroseconds(max, 1, batch) / calls;
}

void Compare(ProcessGroup& host, const Stream& stream, const std::array<Contestant, 2>& contestants,
             Operation operation, size_t bytes, int calls) {
  const int rank = host.rank();
  const int size = host.size();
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
      times[turn][round] = TimeCalls(host, stream, contestants[turn], collective, calls);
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
    const auto host = Checked(ProcessGroup::Create(*store, rank, size));
    const int gpu = rank % gpus;
    const Stream stream = Checked(Stream::Cuda(gpu));
    CudaEngine ipc(*host, *store, {.nccl = true, .ipc = true});
    CudaEngine staged(*host, *store, {});
    Check(ipc.Open(gpu));
    Check(ipc.ConnectIpc());
    Require(ipc.may_have_ipc(), "the IPC route is refused");
    const bool apart = Checked(ipc.directory().AllApart(gpu));
    const std::array contestants = {
        OnEngine(*host, ipc, stream),
        apart ? OnNccl(*host, stream) : OnEngine(*host, staged, stream)};
    if (rank == 0) {
      std::printf("%d ranks, %d GPUs\n%-10s %9s %10s %10s %6s\n", size, gpus, "", "bytes",
                  "IPC, us", apart ? "NCCL, us" : "staged, us", "ratio");
    }
    for (const Operation operation : {Operation::kAllReduce, Operation::kAllGather}) {
      for (const char* bytes : arguments.subspan(2)) {
        Compare(*host, stream, contestants, operation, std::stoull(bytes), gpus > 1 ? 200 : 10);
      }
    }
  });
}

}  // namespace
}  // namespace shoal::benchmarks

int main(int argc, char** argv) { return shoal::benchmarks::Main({argv, argv + argc}); }
