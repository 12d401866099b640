// NCCL for double.h. It blocks the host where NCCL's source does:
//
// - Making a communicator waits for all of its ranks, and a split for all of the parent's
// (init.cc).
// - The end of a group first connects what its calls are the first to use: all ranks for a
//   collective (`runtimeConn` in enqueue.cc), and the peer for each direction of messages (the
//   preconnect jobs in group.cc).
// - Finalizing, destroying and aborting wait for the communicator's queued calls (`commDestroySync`
//   in init.cc). Inside a group, an abort waits only at the group's end.
//
// A non-blocking communicator does the first two on a thread, and its calls are not on the stream
// until it says that it is ready. A communicator's calls run in the order issued, on any streams.
// Calls are logged to NCCL_DEBUG_FILE in NCCL's format, with more lines that begin "double:".

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdarg>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/cuda/double.h"
#include "tests/cuda/double_wire.h"

struct ncclComm {
  ncclComm(std::string folder, int rank, int size, int gpu, bool blocking)
      : wire(std::move(folder), rank, size), gpu(gpu), blocking(blocking) {}

  shoal::cuda_double::Wire wire;
  const int gpu;
  const bool blocking;
  std::atomic<int> state = 0;
  std::atomic<int> busy = 0;  // Threads of a non-blocking communicator.
  std::atomic<uint64_t> queued = 0;
  std::atomic<uint64_t> ended = 0;
  std::atomic<bool> destroyed = false;
  int children = 0;
  std::set<std::pair<char, int>> connected;
  std::vector<std::function<double()>> factors;
};

namespace shoal::cuda_double {
namespace {

enum NcclResult : uint8_t {
  kCudaError = 1,
  kInternalError = 3,
  kInvalidArgument,
  kInvalidUsage,
  kRemoteError,
  kInProgress
};

constexpr int kBuiltInOps = 5;

using UniqueId = std::array<char, 128>;

// The start of ncclConfig_t. `size` says how much of it a caller has.
struct Config {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
  int cluster_size;
  int min_blocks;
  int max_blocks;
};

// What a group holds for one communicator.
struct Batch {
  ncclComm* comm;
  CUstream_st* stream;
  std::vector<NcclCall> calls;
};

struct OpenGroup {
  int depth = 0;
  std::vector<Batch> batches;
  std::vector<ncclComm*> aborted;
};

// Never destroyed, as torch may call NCCL while its thread ends.
OpenGroup& GroupOfThread() {
  static std::mutex mutex;
  static auto* const groups = new std::deque<OpenGroup>;
  thread_local OpenGroup* const own = [] {
    const std::lock_guard lock(mutex);
    return &groups->emplace_back();
  }();
  return *own;
}

std::atomic<const char*> last_message = "";

[[gnu::format(printf, 1, 2)]] void Log(const char* format, ...) {
  const char* path = std::getenv("NCCL_DEBUG_FILE");
  if (path == nullptr) return;
  std::array<char, 512> text = {};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text.data(), text.size(), format, arguments);
  va_end(arguments);
  const int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  dprintf(fd, "NCCL INFO %s\n", text.data());
  close(fd);
}

// Runs `job` now, or on a thread if the communicators are non-blocking.
int Perform(const std::vector<ncclComm*>& comms, std::function<int()> job) {
  if (comms.front()->blocking) return job();
  for (ncclComm* comm : comms) {
    comm->state = kInProgress;
    ++comm->busy;
  }
  std::thread([comms, job = std::move(job)] {
    const int code = job();
    for (ncclComm* comm : comms) {
      comm->state = code;
      --comm->busy;
    }
  }).detach();
  return kInProgress;
}

void Drain(ncclComm& comm) {
  while (comm.ended < comm.queued || comm.busy > 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

// `parent` is null for a communicator that is made from a unique id.
int Join(ncclComm** result, const char* how, const std::string& folder, int rank, int size,
         const Config* config, const ncclComm* parent) {
  static std::mutex mutex;
  static auto* const comms = new std::deque<ncclComm>;  // Kept, so that a late use is caught.
  if (parent == nullptr && CheckCaptureMode() != 0) return kCudaError;
  const bool inherits = config == nullptr && parent != nullptr;
  const bool blocking = inherits ? parent->blocking : config == nullptr || config->blocking != 0;
  const int gpu = parent != nullptr ? parent->gpu : std::max(CurrentGpu(), 0);
  ContextOf(gpu);
  std::unique_lock lock(mutex);
  ncclComm* const comm = *result = &comms->emplace_back(folder, rank, size, gpu, blocking);
  lock.unlock();
  Log("%s comm %p rank %d nranks %d cudaDev %d - Init START", how, comm, rank, size, gpu);
  if (config != nullptr && config->size >= sizeof(Config)) {
    Log("double: blocking %d minCTAs %d maxCTAs %d", blocking, config->min_blocks,
        config->max_blocks);
  }
  return Perform({comm}, [comm]() -> int {
    const std::vector<std::string> gpus = comm->wire.Exchange(std::to_string(comm->gpu));
    if (comm->wire.aborted) return kInternalError;
    const char* sharing = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
    if (std::set(gpus.begin(), gpus.end()).size() == gpus.size()) return 0;
    if (sharing != nullptr && std::string_view(sharing) == "1") return 0;
    last_message = "Duplicate GPU detected";
    return kInvalidUsage;
  });
}

bool Connect(const std::vector<Batch>& batches) {
  struct Link {
    Wire* wire;
    Wire::Kind awaited;
    int peer;
  };
  std::vector<Link> links;
  for (const auto& [comm, stream, calls] : batches) {
    const auto connect = [&links, comm = comm](Wire::Kind own, Wire::Kind theirs, int peer) {
      if (!comm->connected.emplace(own, peer).second) return;
      comm->wire.Put(own, peer, "");
      links.push_back({&comm->wire, theirs, peer});
    };
    for (const NcclCall& call : calls) {
      if (call.name == "Send") connect(Wire::kSender, Wire::kReceiver, call.peer);
      if (call.name == "Recv") connect(Wire::kReceiver, Wire::kSender, call.peer);
      for (int peer = 0; peer < comm->wire.size && !call.is_message(); ++peer) {
        connect(Wire::kSetup, Wire::kSetup, peer);
      }
    }
  }
  return std::ranges::all_of(
      links, [](const Link& link) { return link.wire->Take(link.awaited, link.peer).has_value(); });
}

void Launch(const Batch& batch) {
  ncclComm& comm = *batch.comm;
  const OnGpu on_gpu(comm.gpu);
  const bool captured = StateOf(batch.stream).capture != 0;
  Enqueue(batch.stream, [&comm, calls = batch.calls, turn = captured ? 0 : ++comm.queued] {
    comm.wire.Await([&] { return comm.ended + 1 >= turn; });
    RunNcclCalls(comm.wire, calls);
    if (turn != 0) ++comm.ended;
  });
}

int EndGroup() {
  const OpenGroup group = std::exchange(GroupOfThread(), {});
  for (ncclComm* comm : group.aborted) Drain(*comm);
  if (group.batches.empty()) return 0;
  std::vector<ncclComm*> comms;
  for (const Batch& batch : group.batches) {
    comms.push_back(batch.comm);
    const OnGpu on_gpu(batch.comm->gpu);
    Log("double: launch of %zu calls on comm %p with priority %d", batch.calls.size(), batch.comm,
        StateOf(batch.stream).priority);
  }
  return Perform(comms, [batches = group.batches]() -> int {
    if (!Connect(batches)) return kInternalError;
    std::ranges::for_each(batches, Launch);
    return 0;
  });
}

int Add(ncclComm* comm, CUstream_st* stream, NcclCall call) {
  Require(!comm->destroyed, "a communicator was used after it was destroyed");
  if (comm->wire.aborted) return kInvalidUsage;
  Require(comm->state != kInProgress, "a communicator was used before it was ready");
  Log("%s: opCount 0 sendbuff %p recvbuff %p count %zu datatype %d op %d root %d comm %p "
      "[nranks=%d] stream %p",
      call.name.c_str(), call.input, call.output, call.count, call.type, call.op, call.peer, comm,
      comm->wire.size, stream);
  if (call.peer < 0 || call.peer >= comm->wire.size) return kInvalidArgument;
  for (const void* buffer : {call.input, static_cast<const void*>(call.output)}) {
    const int gpu = GpuOfMemory(buffer).value_or(-1);
    Require(gpu < 0 || gpu == comm->gpu, "a buffer is not on its communicator's GPU");
  }
  if (call.op >= kBuiltInOps) call.factor = comm->factors.at(call.op - kBuiltInOps);
  OpenGroup& group = GroupOfThread();
  auto batch = std::ranges::find(group.batches, comm, &Batch::comm);
  if (batch == group.batches.end()) batch = group.batches.insert(batch, {comm, stream});
  batch->calls.push_back(std::move(call));
  return group.depth > 0 ? 0 : EndGroup();
}

void CheckInPlace(const ncclComm& comm, const void* part, const void* whole, size_t bytes) {
  const auto offset = static_cast<const char*>(part) - static_cast<const char*>(whole);
  const auto length = static_cast<ptrdiff_t>(bytes);
  Require(
      offset == comm.wire.rank * length || offset <= -length || offset >= comm.wire.size * length,
      "NCCL works in place only on a rank's own part");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* ncclGetErrorString(int /*code*/) { return "refused by the double"; }
const char* ncclGetLastError(ncclComm* /*comm*/) { return last_message; }

int ncclGetVersion(int* version) {
  *version = 23203;
  return 0;
}

int ncclGetUniqueId(void* id) {
  const char* temporary = std::getenv("TMPDIR");
  std::string folder = std::string(temporary != nullptr ? temporary : "/tmp") + "/nccl-XXXXXX";
  Require(mkdtemp(folder.data()) != nullptr, "no folder for messages");
  Require(folder.size() < sizeof(UniqueId), "TMPDIR is too long");
  std::strncpy(static_cast<char*>(id), folder.c_str(), sizeof(UniqueId) - 1);
  static_cast<char*>(id)[sizeof(UniqueId) - 1] = 0;
  return 0;
}

int ncclCommInitRankConfig(ncclComm** comm, int size, std::array<char, 128> id, int rank,
                           void* config) {
  return Join(comm, __func__, id.data(), rank, size, static_cast<Config*>(config), nullptr);
}

int ncclCommInitRank(ncclComm** comm, int size, std::array<char, 128> id, int rank) {
  return Join(comm, __func__, id.data(), rank, size, nullptr, nullptr);
}

int ncclCommInitRankScalable(ncclComm** comm, int size, int rank, int /*ids*/, const char* id,
                             void* config) {
  return Join(comm, __func__, id, rank, size, static_cast<Config*>(config), nullptr);
}

int ncclCommSplit(ncclComm* comm, int color, int key, ncclComm** child, void* config) {
  const std::string own = std::to_string(color) + " ";
  const std::string folder =
      comm->wire.folder + "." + std::to_string(comm->children++) + "_" + std::to_string(color);
  const std::vector<std::string> all = comm->wire.Exchange(own + std::to_string(key));
  if (comm->wire.aborted) return kInternalError;
  *child = nullptr;
  if (color < 0) {
    Log("double: split of comm %p without this rank", comm);
    return 0;
  }
  int rank = 0;
  int size = 0;
  for (int peer = 0; peer < comm->wire.size; ++peer) {
    if (!all[peer].starts_with(own)) continue;
    ++size;
    rank +=
        std::pair(std::stoi(all[peer].substr(own.size())), peer) < std::pair(key, comm->wire.rank);
  }
  return Join(child, __func__, folder, rank, size, static_cast<Config*>(config), comm);
}

int ncclCommShrink(ncclComm* comm, const int* excluded, int count, ncclComm** child, void* config,
                   int abort_parent) {
  const int rank = comm->wire.rank;
  const auto below = std::count_if(excluded, excluded + count, [&](int r) { return r < rank; });
  if (abort_parent != 0) comm->wire.aborted = true;
  Drain(*comm);
  return Join(child, __func__, comm->wire.folder + "." + std::to_string(comm->children++),
              rank - static_cast<int>(below), comm->wire.size - count, static_cast<Config*>(config),
              comm);
}

int ncclCommGetAsyncError(ncclComm* comm, int* state) {
  *state = comm->state == 0 && Planted("nccl_error") ? int{kRemoteError} : comm->state.load();
  return 0;
}

int ncclCommFinalize(ncclComm* comm) {
  return Perform({comm}, [comm] {
    comm->wire.Await([comm] { return comm->ended == comm->queued; });
    return 0;
  });
}

int ncclCommDestroy(ncclComm* comm) {
  Drain(*comm);
  comm->destroyed = true;
  comm->wire.Leave();
  Log("comm %p rank %d - Destroy COMPLETE", comm, comm->wire.rank);
  return 0;
}

int ncclCommAbort(ncclComm* comm) {
  comm->wire.aborted = true;
  comm->wire.Leave();
  Log("comm %p rank %d - Abort COMPLETE", comm, comm->wire.rank);
  GroupOfThread().aborted.push_back(comm);
  return GroupOfThread().depth > 0 ? 0 : EndGroup();
}

int ncclCommCount(ncclComm* comm, int* size) {
  *size = comm->wire.size;
  return 0;
}

int ncclCommUserRank(ncclComm* comm, int* rank) {
  *rank = comm->wire.rank;
  return 0;
}

int ncclCommSuspend(ncclComm* comm, int /*flags*/) {
  Log("double: suspend comm %p", comm);
  return 0;
}

int ncclCommResume(ncclComm* comm) {
  Log("double: resume comm %p", comm);
  return 0;
}

int ncclCommMemStats(ncclComm* /*comm*/, int which, uint64_t* value) {
  *value = which;
  return 0;
}

int ncclMemAlloc(cuda::Address* address, size_t size) {
  Log("double: allocate %zu bytes", size);
  return cuda::cuMemAlloc_v2(address, size) == 0 ? 0 : kCudaError;
}

int ncclMemFree(cuda::Address address) { return cuda::cuMemFree_v2(address) == 0 ? 0 : kCudaError; }

int ncclCommRegister(ncclComm* comm, void* data, size_t size, void** handle) {
  Log("double: register %zu bytes with comm %p", size, comm);
  *handle = data;
  return 0;
}

int ncclCommDeregister(ncclComm* /*comm*/, void* /*handle*/) { return 0; }

int ncclRedOpCreatePreMulSum(int* op, void* scalar, int type, int on_host, ncclComm* comm) {
  *op = kBuiltInOps + static_cast<int>(comm->factors.size());
  comm->factors.emplace_back([=, now = on_host != 0 ? ReadScalar(type, scalar) : 0] {
    return on_host != 0 ? now : ReadScalar(type, cuda::CudaDoubleReach(scalar, SizeOfType(type)));
  });
  return 0;
}

int ncclRedOpDestroy(int /*op*/, ncclComm* /*comm*/) { return 0; }

int ncclGroupStart() {
  ++GroupOfThread().depth;
  return 0;
}

int ncclGroupEnd() {
  if (GroupOfThread().depth == 0) return kInvalidUsage;
  return --GroupOfThread().depth > 0 ? 0 : EndGroup();
}

// The estimate is a microsecond for each call.
int ncclGroupSimulateEnd(char* info) {
  constexpr size_t kOffsetOfEstimate = 16;
  float estimate = 0;
  for (const Batch& batch : std::exchange(GroupOfThread(), {}).batches) {
    estimate += static_cast<float>(batch.calls.size());
  }
  std::memcpy(info + kOffsetOfEstimate, &estimate, sizeof estimate);
  return 0;
}

int ncclSend(const void* data, size_t count, int type, int peer, ncclComm* comm,
             CUstream_st* stream) {
  return Add(comm, stream, {"Send", data, nullptr, count, type, 0, peer});
}

int ncclRecv(void* data, size_t count, int type, int peer, ncclComm* comm, CUstream_st* stream) {
  return Add(comm, stream, {"Recv", nullptr, data, count, type, 0, peer});
}

int ncclBroadcast(const void* input, void* output, size_t count, int type, int root, ncclComm* comm,
                  CUstream_st* stream) {
  return Add(comm, stream, {"Broadcast", input, output, count, type, 0, root});
}

int ncclBcast(void* data, size_t count, int type, int root, ncclComm* comm, CUstream_st* stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

int ncclGather(const void* input, void* output, size_t count, int type, int root, ncclComm* comm,
               CUstream_st* stream) {
  return Add(comm, stream, {"Gather", input, output, count, type, 0, root});
}

int ncclScatter(const void* input, void* output, size_t count, int type, int root, ncclComm* comm,
                CUstream_st* stream) {
  return Add(comm, stream, {"Scatter", input, output, count, type, 0, root});
}

int ncclAlltoAll(const void* input, void* output, size_t count, int type, ncclComm* comm,
                 CUstream_st* stream) {
  return Add(comm, stream, {"AlltoAll", input, output, count, type});
}

int ncclAllGather(const void* input, void* output, size_t count, int type, ncclComm* comm,
                  CUstream_st* stream) {
  CheckInPlace(*comm, input, output, count * SizeOfType(type));
  return Add(comm, stream, {"AllGather", input, output, count, type});
}

int ncclAllReduce(const void* input, void* output, size_t count, int type, int op, ncclComm* comm,
                  CUstream_st* stream) {
  return Add(comm, stream, {"AllReduce", input, output, count, type, op});
}

int ncclReduce(const void* input, void* output, size_t count, int type, int op, int root,
               ncclComm* comm, CUstream_st* stream) {
  return Add(comm, stream, {"Reduce", input, output, count, type, op, root});
}

int ncclReduceScatter(const void* input, void* output, size_t count, int type, int op,
                      ncclComm* comm, CUstream_st* stream) {
  CheckInPlace(*comm, output, input, count * SizeOfType(type));
  return Add(comm, stream, {"ReduceScatter", input, output, count, type, op});
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shoal::cuda_double
