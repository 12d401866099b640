// Every call of the installed headers. The argument names the case to run.

#include <shoal/collective.h>
#include <shoal/cuda_group.h>
#include <shoal/memory.h>
#include <shoal/process_group.h>
#include <shoal/status.h>
#include <shoal/store.h>
#include <shoal/stream.h>

#include <array>
#include <future>
#include <map>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "ranks.h"

namespace {

using namespace std::chrono_literals;
using shoal::DType;
using shoal::ProcessGroup;
using shoal::ReduceOp;
using shoal::StatusCode;
using Ints = std::vector<int32_t>;

// How many of the 13 places that Shoal writes to accept a T.
template <typename T>
constexpr int CountOutputs() {
  int count = 0;
  count += requires(T out) { shoal::AllReduce(out); };
  count += requires(T out, Ints in) { shoal::AllReduce(in, out); };
  count += requires(T out) { shoal::Reduce(out, 0); };
  count += requires(T out, Ints in) { shoal::ReduceScatter(in, out); };
  count += requires(T out) { shoal::Broadcast(out, 0); };
  count += requires(T out, Ints in) { shoal::AllGather(in, out); };
  count += requires(T out, Ints in) { shoal::Gather(in, out, 0); };
  count += requires(T out, Ints in) { shoal::Scatter(in, out, 0); };
  count += requires(T out, Ints in) { shoal::AllToAll(in, out); };
  count += requires(T out, ProcessGroup group) { group.Receive(out, 0); };
  count += requires(T out) { shoal::ReceiveMessage{out, 0}; };
  count += requires(T out) { shoal::AllReduce({out.data(), 1}); };
  count += requires(T out, Ints in) { shoal::AllGather(in, {out.data(), 1, DType::kInt32}); };
  return count;
}
static_assert(CountOutputs<Ints&>() == 13);
static_assert(CountOutputs<std::span<int32_t>>() == 13);
static_assert(CountOutputs<const Ints&>() == 0);
static_assert(CountOutputs<std::span<const int32_t>>() == 0);
static_assert(CountOutputs<shoal::ConstBuffer>() == 0);
static_assert(!std::is_convertible_v<std::vector<shoal::ConstBuffer>, shoal::Parts>);
static_assert(!std::is_convertible_v<Ints, shoal::ConstBuffer>, "a temporary would dangle");

void InGroup(int size, const std::function<void(ProcessGroup&, int)>& body) {
  ForkRanks(size, [&](shoal::Store& store, int rank) {
    body(*ProcessGroup::Create(store, rank, size, {.timeout = 1min}).value(), rank);
  });
}

void Collectives() {
  InGroup(2, [](ProcessGroup& group, int rank) {
    CHECK(group.rank() == rank && group.size() == 2);
    const auto gives = [&](const shoal::Collective& call, const Ints& output, const Ints& wanted) {
      group.Run(call).ThrowIfError();
      return output == wanted;
    };
    const Ints own = {10 * rank + 1, 10 * rank + 2};
    Ints data = own;
    Ints one(1);
    Ints all(4);
    CHECK(gives(shoal::Reduce(data, 1), data, rank == 1 ? Ints{12, 14} : own));
    CHECK(gives(shoal::Broadcast(data, 1), data, {12, 14}));
    CHECK(gives(shoal::AllReduce(data), data, {24, 28}));
    CHECK(gives(shoal::AllReduce(own, data, ReduceOp::kMax), data, {11, 12}));
    CHECK(gives(shoal::ReduceScatter(own, one), one, {12 + 2 * rank}));
    CHECK(gives(shoal::Scatter(own, one, 1), one, {11 + rank}));
    CHECK(gives(shoal::AllToAll(own, data), data, {1 + rank, 11 + rank}));
    CHECK(gives(shoal::Gather(own, all, 0), all, rank == 0 ? Ints{1, 2, 11, 12} : Ints(4)));
    CHECK(gives(shoal::AllGather(own, {all.data(), 4}), all, {1, 2, 11, 12}));
    CHECK(group.Run(shoal::Barrier()).ok() && group.calls() == 10);
    const shoal::Traffic row = group.traffic().front();
    CHECK(row.operation == shoal::Operation::kAllReduce && row.route == "staged");
    CHECK(row.calls == 2 && row.bytes == 16);

    // Parts of different sizes, in a list that is gone before the call runs.
    const shoal::Collective uneven = shoal::AllGather(
        {own.data(), 1U + rank}, std::vector<shoal::Buffer>{{&all[3], 1}, {all.data(), 2}});
    CHECK(gives(uneven, all, {11, 12, 11, 1}));
    const std::array<shoal::ConstBuffer, 2> swapped = {{{&own[1], 1}, {own.data(), 1}}};
    CHECK(gives(shoal::Scatter(swapped, one, 0), one, {2 - rank}));

    std::array<double, 1> real = {2};
    CHECK(group.Run(shoal::AllReduce(real, {ReduceOp::kPremulSum, 1.0 + rank})).ok());
    uint16_t bfloat16 = 0x3f80;
    CHECK(group.Run(shoal::AllReduce({&bfloat16, 1, DType::kBFloat16})).ok());
    CHECK(real[0] == 6 && bfloat16 == 0x4000);

    const shoal::Status refused = group.Run(shoal::Broadcast(data, 7));
    CHECK(refused.code() == StatusCode::kInvalidArgument && !shoal::Failure::Of(refused));
    CHECK(group.failure().ok());
  });
  CHECK(shoal::NameOf(DType::kBFloat16) == std::string("bfloat16"));
  CHECK(shoal::NameOf(ReduceOp::kBitXor) == std::string("BXOR"));
  CHECK(shoal::NameOf(shoal::Operation::kAllToAll) == std::string("all_to_all"));
  CHECK(shoal::ConstBuffer(nullptr, 3, DType::kComplex64).bytes() == 24);
}

void WorkAndMessages() {
  InGroup(2, [](ProcessGroup& group, int rank) {
    Ints data = {1};
    const shoal::Work work = group.Start(shoal::AllReduce(data));
    std::promise<shoal::Status> outcome;
    work.OnDone([&](const shoal::Status& status) { outcome.set_value(status); });
    CHECK(outcome.get_future().get().ok() && work.done() && data[0] == 2);

    const auto twice = [&](const ProcessGroup::Runner& run) {
      const shoal::Status status = run(shoal::AllReduce(data));
      return status.ok() ? run(shoal::AllReduce(data)) : status;
    };
    CHECK(group.RunBatch(twice).ok() && group.StartBatch(twice).Wait().ok() && data[0] == 32);

    const Ints own = {rank + 1};
    Ints got(2);
    const shoal::Work receive = group.Receive(got, shoal::kAnySource, 7, {.allow_shorter = true});
    CHECK(receive.Wait(1ms).code() == StatusCode::kDeadlineExceeded && !receive.done());
    CHECK(group.MonitoredBarrier(1min).ok());
    CHECK(group.Send(own, 1 - rank, 7).Wait().ok() && receive.Wait().ok());
    CHECK(receive.source() == 1 - rank && got == Ints{2 - rank, 0});

    group.SetTimeout(shoal::kForever);
    CHECK(group.timeout() == shoal::kForever);
    group.Shutdown();
    CHECK(!group.Run(shoal::Barrier()).ok());
  });
}

void Failures() {
  ForkRanks(2, [](shoal::FileStore& store, int rank) {
    const auto group = ProcessGroup::Create(store, rank, 2, {.global_ranks = {4, 9}}).value();
    group->SetDescription("the pair");
    if (rank == 1) group->Abort("for a reason");
    const shoal::Status status = group->Run(shoal::Barrier());
    const shoal::Failure failure = shoal::Failure::Of(status).value();
    CHECK(shoal::NameOf(failure.kind) == std::string("aborted") && failure.ranks == Ints{9});
    CHECK(failure.text == status.message() &&
          failure.text.find("for a reason") != std::string::npos);
    CHECK(!group->failure().ok());
  });
  ForkRanks(2, [](shoal::FileStore& store, int rank) {
    const auto group = ProcessGroup::Create(store, rank, 2).value();
    if (rank == 1) return store.Wait({"over"}, 1min).ThrowIfError();
    shoal::Collective barrier = shoal::Barrier();
    barrier.timeout = 10ms;
    CHECK(shoal::Failure::Of(group->Run(barrier)).value().kind == shoal::Failure::Kind::kTimeout);
    CHECK(store.Set("over", "").ok());
  });

  const shoal::StatusOr<int> missing = shoal::Status(StatusCode::kNotFound, "no such thing");
  CHECK((std::ostringstream() << missing.status()).str() == "NOT_FOUND: no such thing");
  try {
    CHECK(*missing < 0);
    CHECK(false);
  } catch (const std::runtime_error& error) {
    CHECK(error.what() == missing.status().ToString());
  }
}

void Shrinking() {
  InGroup(3, [](ProcessGroup& group, int rank) {
    if (rank == 1) std::_Exit(0);
    const shoal::Failure failure = shoal::Failure::Of(group.Run(shoal::Barrier())).value();
    const auto survivors = group.Shrink(failure.ranks).value();
    CHECK(survivors->rank() == rank / 2 && survivors->global_ranks() == Ints{0, 2});
    Ints data = {rank + 1};
    CHECK(survivors->Run(shoal::AllReduce(data)).ok() && data[0] == 4);
  });
}

struct BackwardsExecutor : shoal::Executor {
  int Concurrency(int /*cores*/) const override { return 2; }
  void ParallelFor(int count, const std::function<void(int)>& task) override {
    for (; count > 0; ++tasks) task(--count);
  }

  int tasks = 0;
};

void LentThreads() {
  ForkRanks(2, [](shoal::Store& store, int rank) {
    setenv("SHOAL_THREADS", "2", 1);
    const auto group = ProcessGroup::Create(store, rank, 2).value();
    Ints data(1 << 20, rank + 1);
    BackwardsExecutor executor;
    shoal::Collective sum = shoal::AllReduce(data);
    sum.executor = &executor;
    CHECK(group->Start(sum).Wait().ok() && executor.tasks == 0);
    CHECK(group->Run(sum).ok() && executor.tasks > 0 && data == Ints(data.size(), 6));
  });
}

// Serves from a FileStore, or refuses if it has none.
struct OwnStore : shoal::Store {
  shoal::Status Set(const std::string& key, const std::string& value) override {
    return files != nullptr ? files->Set(key, value) : Refusal();
  }
  shoal::StatusOr<std::optional<std::string>> Find(const std::string& key) override {
    return files != nullptr ? files->Find(key) : Refusal();
  }
  static shoal::Status Refusal() { return {StatusCode::kPermissionDenied, "the store is shut"}; }

  shoal::FileStore* files = nullptr;
};

void Stores() {
  ForkRanks(2, [](shoal::FileStore& files, int rank) {
    OwnStore store;
    const shoal::Status refused = ProcessGroup::Create(store, rank, 2).status();
    CHECK(refused.message().find("the store is shut") != std::string::npos);
    store.files = &files;
    CHECK(ProcessGroup::Create(store, rank, 2).value()->Run(shoal::Barrier()).ok());
  });
  const auto store = shoal::FileStore::Open("own.store", 1).value();
  CHECK(store->path() == "own.store" && store->world_size() == 1);
  CHECK(store->Set("text", "a").ok() && store->Append("text", "b").ok());
  CHECK(*store->Get("text", shoal::kForever) == "ab");
  CHECK(*store->CompareSet("text", "ab", "c") == "c" && *store->Add("count", 2) == 2);
  CHECK(*store->Keys() == std::vector<std::string>{"count", "text"});
  CHECK(*store->Delete("text") && !*store->Delete("text") && !store->Find("text")->has_value());
  CHECK(store->Wait({"text"}, 1ms).code() == StatusCode::kDeadlineExceeded);
}

void SeveralMachines() {
  ForkRanks(3, [](shoal::Store& store, int rank) {
    setenv("GLOO_SOCKET_IFNAME", "lo", 1);
    setenv("SHOAL_MACHINE", rank == 0 ? "a" : "b", 1);
    const auto group = ProcessGroup::Create(store, rank, 3, {.network = shoal::GlooNetwork()});
    Ints data = {rank + 1};
    CHECK((*group)->Run(shoal::AllReduce(data)).ok() && data[0] == 6);
    CHECK((*group)->traffic().front().route == "hierarchical");
  });
}

void BlocksAndStreams() {
  ForkRanks(2, [](shoal::FileStore& store, int rank) {
    if (rank == 1) {
      const shoal::BlockRef block = shoal::Import(*store.Get("ticket", 1min), 1min).value();
      CHECK(block->data[0] == std::byte{'x'} && shoal::GetAllocatorStats().imports == 1);
      return;
    }
    const shoal::BlockRef block = shoal::Allocate(1000).value();
    CHECK(block->size == 1000 && block->gpu == shoal::kNoGpu);
    CHECK(shoal::FindBlock(block->data + 1)->data == block->data && !shoal::FindBlock(&rank));

    const shoal::Stream stream = shoal::Stream::Host();
    {
      const shoal::StreamGuard guard(stream);
      CHECK(shoal::CurrentStream() == stream && stream.gpu() == shoal::kNoGpu);
    }
    CHECK(shoal::CurrentStream().is_default() && shoal::CurrentStream() == shoal::Stream());
    std::promise<shoal::Status> go;
    CHECK(stream.Enqueue([&] { return go.get_future().get(); }).ok());
    CHECK(shoal::Copy(block->data, "x", 1, stream).ok());
    shoal::RecordStream(block->data, stream);
    const shoal::Event event = stream.Record();
    CHECK(!event.Query() && event.Synchronize(1ms).code() == StatusCode::kDeadlineExceeded);
    go.set_value({StatusCode::kDataLoss, "a task failed"});
    CHECK(event.Synchronize(1min).code() == StatusCode::kDataLoss);

    CHECK(store.Set("ticket", *shoal::Export(block->data)).ok() && shoal::AwaitImports(1min).ok());
    shoal::EmptyCache();
    const shoal::AllocatorStats stats = shoal::GetAllocatorStats();
    CHECK(stats.allocated_bytes >= 1000 && stats.allocations == 1 && stats.exports == 1);
  });
}

// Needs two GPUs, or the double of their driver.
void Gpus() {
  ForkRanks(2, [](shoal::Store& store, int rank) {
    const int gpu = rank;
    const auto group = shoal::CudaGroup::Create(store, rank, 2, gpu, {.timeout = 1min}).value();
    const shoal::Stream own = shoal::Stream::Cuda(gpu).value();
    const shoal::StreamGuard guard(shoal::Stream::FromCuda(gpu, own.cuda_handle()));
    const shoal::Stream stream = shoal::CurrentStream(gpu);

    const auto pinned = shoal::Allocate(2 * sizeof(float), shoal::Memory::Pinned(gpu)).value();
    const auto block = shoal::Allocate(pinned->size, shoal::Memory::OnGpu(gpu)).value();
    auto* const host = reinterpret_cast<float*>(pinned->data);
    auto* const device = reinterpret_cast<float*>(block->data);
    host[0] = static_cast<float>(rank + 1);
    CHECK(block->gpu == gpu && shoal::Copy(device, host, sizeof(float), stream).ok());
    CHECK(group->Run(shoal::AllReduce({device, 1})).ok());
    CHECK(stream.Wait(*group->Start(shoal::AllReduce({device, 1})), 1min).ok());

    const shoal::SendMessage sends[] = {{{device, 1}, 1 - rank}};
    const shoal::ReceiveMessage receives[] = {{{device + 1, 1}, 1 - rank}};
    CHECK(group->Exchange(sends, receives)->Synchronize(1min).ok() && group->Synchronize().ok());
    CHECK(shoal::Copy(host, device, block->size, stream).ok());
    const shoal::Event copied = stream.Record();
    CHECK(copied.cuda_handle() != nullptr && copied.Synchronize(1min).ok());
    CHECK(host[0] == 6 && host[1] == 6 && group->traffic().front().calls == 2);

    CHECK(group->failure().ok() && store.Set("done" + std::to_string(rank), "").ok());
    while (!*store.Find("done" + std::to_string(1 - rank))) usleep(1000);
    group->Abort();
    CHECK(!group->failure().ok());
  });
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)()> cases = {
      {"collectives", Collectives},
      {"work", WorkAndMessages},
      {"failures", Failures},
      {"stores", Stores},
      {"machines", SeveralMachines},
      {"blocks", BlocksAndStreams},
      {"gpus", Gpus},
      {"shrinking", Shrinking},
      {"threads", LentThreads},
  };
  if (argc == 2) {
    cases.at(argv[1])();
  } else {
    for (const auto& [name, run] : cases) std::puts(name.c_str());
  }
}
