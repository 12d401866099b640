// NCCL for double.h. A message is a file in a folder that the unique id names, and a send ends when
// its file has been taken. As in NCCL, a wait for a dead peer ends only with an abort, and what a
// non-blocking communicator has accepted is not on the stream until it says that it is ready.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "collectives/nccl/library.h"
#include "tests/cuda/double.h"

namespace {

namespace fake = shoal::cuda_double;
namespace files = std::filesystem;
using shoal::cuda::CudaDoubleReach;

// What a communicator's queued work uses. All of it runs on one stream.
class Wire {
 public:
  Wire(files::path folder, int rank, int size)
      : rank(rank), size(size), folder(std::move(folder)) {}

  void Put(int peer, const void* data, size_t bytes) {
    const files::path file = FileOf(rank, peer, sent_[peer]++);
    std::ofstream(file.string() + "~")
        .write(reinterpret_cast<char*>(CudaDoubleReach(data, bytes)),
               static_cast<std::streamsize>(bytes));
    std::error_code folder_is_gone;
    files::rename(file.string() + "~", file, folder_is_gone);
    untaken_.push_back(file);
  }

  // Zeros after an abort.
  std::string Take(int peer, size_t bytes) {
    const files::path file = FileOf(peer, rank, taken_[peer]++);
    std::string data(bytes, 0);
    if (!Await(file, true)) return data;
    fake::Require(files::file_size(file) == bytes, "the ranks passed NCCL different sizes");
    std::ifstream(file).read(data.data(), static_cast<std::streamsize>(bytes));
    files::remove(file);
    return data;
  }

  void TakeInto(int peer, void* data, size_t bytes) {
    Take(peer, bytes).copy(reinterpret_cast<char*>(CudaDoubleReach(data, bytes)), bytes);
  }

  void Flush() {
    for (const files::path& file : std::exchange(untaken_, {})) Await(file, false);
  }

  const int rank;
  const int size;
  const files::path folder;
  std::atomic<bool> aborted = false;

 private:
  files::path FileOf(int from, int to, int number) const {
    return folder /
           (std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number));
  }

  bool Await(const files::path& file, bool present) const {
    while (files::exists(file) != present && !aborted) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    return !aborted;
  }

  std::map<int, int> sent_;
  std::map<int, int> taken_;
  std::vector<files::path> untaken_;
};

using Step = std::function<void(Wire&)>;

struct Group {
  ncclComm* comm = nullptr;
  CUstream_st* stream = nullptr;
  std::vector<Step> puts;
  std::vector<Step> takes;
};

thread_local std::optional<Group> open_group;

}  // namespace

struct ncclComm {
  std::shared_ptr<Wire> wire;
  int gpu;
  int polls_until_ready = 0;
  std::optional<Group> accepted;
};

namespace {

constexpr int kInvalidUsage = 5;
constexpr int kRemoteError = 6;
constexpr int kEveryone = -1;

size_t SizeOf(int type) { return std::array{1, 1, 4, 4, 8, 8, 2, 4, 8, 2}.at(type); }

int Add(ncclComm* comm, CUstream_st* stream, Step put, Step take) {
  fake::Require(open_group.has_value(), "the double takes calls only in a group");
  fake::Require(comm->polls_until_ready == 0, "a communicator was used before it was ready");
  if (fake::CurrentGpu() != comm->gpu) return kInvalidUsage;
  open_group->comm = comm;
  open_group->stream = stream;
  if (put) open_group->puts.push_back(std::move(put));
  if (take) open_group->takes.push_back(std::move(take));
  return 0;
}

// Gives each taker, or all, the part that is `stride` times its rank into `data`.
Step PutTo(int taker, const void* data, size_t bytes, size_t stride) {
  return [=](Wire& wire) {
    for (int peer = 0; peer < wire.size; ++peer) {
      if (taker != kEveryone && peer != taker) continue;
      wire.Put(peer, static_cast<const char*>(data) + peer * stride, bytes);
    }
  };
}

template <typename T>
void Combine(Wire& wire, void* output, size_t count, int op) {
  using enum shoal::nccl::Op;
  std::vector<T> all(count);
  for (int peer = 0; peer < wire.size; ++peer) {
    const std::string data = wire.Take(peer, count * sizeof(T));
    for (size_t i = 0; i < count; ++i) {
      T value = {};
      std::memcpy(&value, &data[i * sizeof(T)], sizeof value);
      const std::array<T, 5> results = {T(all[i] + value), T(all[i] * value),
                                        std::max(all[i], value), std::min(all[i], value),
                                        T(all[i] + value)};
      all[i] = peer == 0 ? value : results.at(op);
      if (op == kAvg && peer == wire.size - 1) all[i] /= wire.size;
    }
  }
  std::memcpy(CudaDoubleReach(output, count * sizeof(T)), all.data(), count * sizeof(T));
}

Step Reduction(void* output, size_t count, int type, int op) {
  using enum shoal::nccl::Type;
  fake::Require(type == kFloat32 || type == kUint32 || type == kUint8,
                "the double lacks that type");
  return [=](Wire& wire) {
    (type == kFloat32  ? Combine<float>
     : type == kUint32 ? Combine<uint32_t>
                       : Combine<uint8_t>)(wire, output, count, op);
  };
}

void CheckInPlace(const ncclComm& comm, const void* part, const void* whole, size_t bytes) {
  const auto offset = static_cast<const char*>(part) - static_cast<const char*>(whole);
  const auto length = static_cast<ptrdiff_t>(bytes);
  fake::Require(
      offset == comm.wire->rank * length || offset <= -length || offset >= comm.wire->size * length,
      "NCCL works in place only on a rank's own part");
}

}  // namespace

namespace shoal::nccl {

#pragma GCC visibility push(default)
extern "C" {
#define SHOAL_DECLARE(name, Result, ...) Result name(__VA_ARGS__);
SHOAL_NCCL_FUNCTIONS(SHOAL_DECLARE)
#undef SHOAL_DECLARE
}
#pragma GCC visibility pop

const char* ncclGetErrorString(int /*code*/) { return "refused by the double"; }
const char* ncclGetLastError(ncclComm* /*comm*/) { return ""; }

int ncclGetUniqueId(UniqueId* id) {
  std::string folder = files::temp_directory_path() / "nccl-double-XXXXXX";
  fake::Require(mkdtemp(folder.data()) != nullptr, "no folder for messages");
  fake::Require(folder.size() < id->size(), "TMPDIR is too long");
  std::ranges::copy(folder, id->begin());
  return 0;
}

int ncclCommInitRankConfig(ncclComm** comm, int size, UniqueId id, int rank, Config* config) {
  SHOAL_NEEDS_CONTEXT();
  fake::Require(config->blocking == 0, "only a non-blocking communicator can always be aborted");
  const files::path folder = reinterpret_cast<const char*>(id.data());
  const files::path claim = folder / ("gpu" + std::to_string(fake::CurrentGpu()));
  if (!files::create_directory(claim)) return kInvalidUsage;  // Two ranks on one GPU.
  *comm = new ncclComm{std::make_shared<Wire>(folder, rank, size), fake::CurrentGpu(), 3};
  return kInProgress;
}

int ncclCommGetAsyncError(ncclComm* comm, int* state) {
  *state = fake::Planted("nccl_error") ? kRemoteError : 0;
  if (comm->polls_until_ready == 0) return 0;
  *state = kInProgress;
  if (--comm->polls_until_ready > 0 || !comm->accepted) return 0;
  Group group = *std::exchange(comm->accepted, std::nullopt);
  fake::Enqueue(group.stream, [wire = comm->wire, group] {
    for (const Step& put : group.puts) put(*wire);
    for (const Step& take : group.takes) take(*wire);
    wire->Flush();
  });
  return 0;
}

int ncclCommFinalize(ncclComm* comm) {
  comm->polls_until_ready = 2;
  return kInProgress;
}

int ncclCommDestroy(ncclComm* comm) {
  std::error_code still_in_use;
  files::remove(comm->wire->folder / ("gpu" + std::to_string(comm->gpu)), still_in_use);
  files::remove(comm->wire->folder, still_in_use);
  delete comm;
  return 0;
}

int ncclCommAbort(ncclComm* comm) {
  comm->wire->aborted = true;
  return ncclCommDestroy(comm);
}

int ncclGroupStart() {
  open_group.emplace();
  return 0;
}

int ncclGroupEnd() {
  Group group = std::exchange(open_group, std::nullopt).value();
  ncclComm* const comm = group.comm;
  if (comm == nullptr) return 0;
  comm->accepted = std::move(group);
  comm->polls_until_ready = 2;
  return kInProgress;
}

int ncclSend(const void* data, size_t count, int type, int peer, ncclComm* comm,
             CUstream_st* stream) {
  return Add(comm, stream, PutTo(peer, data, count * SizeOf(type), 0), nullptr);
}

int ncclRecv(void* data, size_t count, int type, int peer, ncclComm* comm, CUstream_st* stream) {
  return Add(comm, stream, nullptr,
             [=](Wire& wire) { wire.TakeInto(peer, data, count * SizeOf(type)); });
}

int ncclBroadcast(const void* input, void* output, size_t count, int type, int root, ncclComm* comm,
                  CUstream_st* stream) {
  const size_t bytes = count * SizeOf(type);
  return Add(comm, stream, comm->wire->rank == root ? PutTo(kEveryone, input, bytes, 0) : nullptr,
             [=](Wire& wire) { wire.TakeInto(root, output, bytes); });
}

int ncclAllGather(const void* input, void* output, size_t count, int type, ncclComm* comm,
                  CUstream_st* stream) {
  const size_t bytes = count * SizeOf(type);
  CheckInPlace(*comm, input, output, bytes);
  return Add(comm, stream, PutTo(kEveryone, input, bytes, 0), [=](Wire& wire) {
    for (int peer = 0; peer < wire.size; ++peer) {
      wire.TakeInto(peer, static_cast<char*>(output) + peer * bytes, bytes);
    }
  });
}

int ncclAllReduce(const void* input, void* output, size_t count, int type, int op, ncclComm* comm,
                  CUstream_st* stream) {
  return Add(comm, stream, PutTo(kEveryone, input, count * SizeOf(type), 0),
             Reduction(output, count, type, op));
}

int ncclReduce(const void* input, void* output, size_t count, int type, int op, int root,
               ncclComm* comm, CUstream_st* stream) {
  return Add(comm, stream, PutTo(root, input, count * SizeOf(type), 0),
             comm->wire->rank == root ? Reduction(output, count, type, op) : nullptr);
}

int ncclReduceScatter(const void* input, void* output, size_t count, int type, int op,
                      ncclComm* comm, CUstream_st* stream) {
  const size_t bytes = count * SizeOf(type);
  CheckInPlace(*comm, output, input, bytes);
  return Add(comm, stream, PutTo(kEveryone, input, bytes, bytes),
             Reduction(output, count, type, op));
}

}  // namespace shoal::nccl
