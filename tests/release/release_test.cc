// A program written for Shoal 0.1.0, on all of its public headers and targets. Later versions must
// build and run it as it stands: add to it, but do not adapt it to a change in Shoal.

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <complex>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "allocator/allocator.h"
#include "allocator/block.h"
#include "allocator/memory.h"
#include "allocator/stats.h"
#include "backend/cuda/cuda_group.h"
#include "backend/process_group.h"
#include "collectives/gloo/gloo_network.h"
#include "collectives/message.h"
#include "gmock/gmock.h"
#include "rendezvous/file_store.h"
#include "rendezvous/store.h"
#include "stream/copy.h"
#include "stream/event.h"
#include "stream/stream.h"

#define EXPECT_OK(expression) EXPECT_EQ(expression, absl::OkStatus())

namespace {

using namespace std::chrono_literals;
using shoal::DType;
using shoal::ProcessGroup;
using shoal::ReduceOp;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Ints = std::vector<int32_t>;

shoal::Deadline Soon() { return shoal::Deadline::After(60s); }

std::string NewPath() {
  static int count = 0;
  return testing::TempDir() + "release-" + std::to_string(getpid()) + "-" + std::to_string(++count);
}

// Runs `body(store, rank)` in each of `size` child processes.
void Fork(int size, const std::function<void(shoal::FileStore&, int)>& body) {
  const std::string path = NewPath();
  for (int rank = 0; rank < size; ++rank) {
    if (fork() != 0) continue;
    alarm(120);
    body(*shoal::FileStore::Open(path, size).value(), rank);
    std::fflush(stdout);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  for (int status = 0; wait(&status) > 0;) EXPECT_EQ(status, 0);
}

void InGroup(int size, const std::function<void(ProcessGroup&, int)>& body) {
  Fork(size, [&](shoal::Store& store, int rank) {
    body(*ProcessGroup::Create(store, rank, size, {.timeout = 1min}).value(), rank);
  });
}

// The routes that a group's calls of all_reduce took.
std::vector<shoal::Route> RoutesOfAllReduce(const std::vector<shoal::Traffic>& traffic) {
  std::vector<shoal::Route> routes;
  for (const shoal::Traffic& row : traffic) {
    if (row.operation == shoal::Operation::kAllReduce && row.calls > 0 && row.bytes > 0) {
      routes.push_back(row.route);
    }
  }
  return routes;
}

TEST(ReleaseTest, Collectives) {
  InGroup(2, [](ProcessGroup& group, int rank) {
    EXPECT_EQ(group.rank(), rank);
    EXPECT_EQ(group.size(), 2);
    const Ints own = {10 * rank + 1, 10 * rank + 2};
    Ints data = own;
    EXPECT_OK(group.Run(shoal::AllReduce(data)));
    EXPECT_THAT(data, ElementsAre(12, 14));
    EXPECT_OK(group.Run(shoal::AllReduce(own, data, ReduceOp::kMax)));
    EXPECT_THAT(data, ElementsAre(11, 12));
    data = own;
    EXPECT_OK(group.Run(shoal::Reduce(data, 1, ReduceOp::kSum)));
    EXPECT_EQ(data, (rank == 1 ? Ints{12, 14} : own));
    EXPECT_OK(group.Run(shoal::Broadcast(data, 0)));
    EXPECT_THAT(data, ElementsAre(1, 2));

    Ints one(1);
    EXPECT_OK(group.Run(shoal::ReduceScatter(own, one, ReduceOp::kSum)));
    EXPECT_THAT(one, ElementsAre(12 + 2 * rank));
    EXPECT_OK(group.Run(shoal::Scatter(own, one, 1)));
    EXPECT_THAT(one, ElementsAre(11 + rank));
    EXPECT_OK(group.Run(shoal::AllToAll(own, data)));
    EXPECT_THAT(data, ElementsAre(1 + rank, 11 + rank));

    Ints all(4);
    EXPECT_OK(group.Run(shoal::Gather(own, all, 0)));
    EXPECT_EQ(all, (rank == 0 ? Ints{1, 2, 11, 12} : Ints(4)));
    EXPECT_OK(group.Run(shoal::AllGather(own, all)));
    EXPECT_THAT(all, ElementsAre(1, 2, 11, 12));
    EXPECT_OK(group.Run(shoal::Barrier()));
    EXPECT_EQ(group.calls(), 10);
    EXPECT_THAT(RoutesOfAllReduce(group.traffic()), ElementsAre(shoal::Route::kStaged));
  });
}

TEST(ReleaseTest, BuffersAndReductions) {
  InGroup(2, [](ProcessGroup& group, int rank) {
    const std::map<ReduceOp, int> results = {{ReduceOp::kSum, 9},      {ReduceOp::kAvg, 4},
                                             {ReduceOp::kProduct, 18}, {ReduceOp::kMin, 3},
                                             {ReduceOp::kMax, 6},      {ReduceOp::kBitAnd, 2},
                                             {ReduceOp::kBitOr, 7},    {ReduceOp::kBitXor, 5}};
    for (const auto& [op, result] : results) {
      int64_t value = 3 + 3 * rank;
      EXPECT_OK(group.Run(shoal::AllReduce({&value, 1}, op)));
      EXPECT_EQ(value, result) << shoal::NameOf(op);
    }
    std::array<double, 1> array = {2};
    EXPECT_OK(group.Run(shoal::AllReduce(array, {ReduceOp::kPremulSum, 1.0 + rank})));
    EXPECT_OK(group.Run(shoal::AllReduce(std::span(array))));
    EXPECT_EQ(array[0], 12);
    uint16_t bfloat16 = 0x3f80;
    EXPECT_OK(group.Run(shoal::AllReduce({&bfloat16, 1, DType::kBFloat16})));
    EXPECT_EQ(bfloat16, 0x4000);

    // Parts of different sizes, one of which is the input.
    Ints all = {rank == 0 ? 1 : 0, 2 * rank, 3 * rank};
    const std::vector<shoal::Buffer> parts = {{all.data(), 1}, {&all[1], 2}};
    EXPECT_OK(group.Run(shoal::AllGather(parts[rank], parts)));
    EXPECT_THAT(all, ElementsAre(1, 2, 3));
    EXPECT_EQ(parts[1].data, reinterpret_cast<std::byte*>(&all[1]));
    EXPECT_EQ(parts[1].count, 2);
    EXPECT_EQ(parts[1].dtype, DType::kInt32);
    EXPECT_EQ(parts[1].bytes(), 8);

    const shoal::Buffer front(all.data(), 2);
    EXPECT_TRUE(absl::IsInvalidArgument(group.Run(shoal::AllReduce(front, parts[1]))));
    shoal::Collective barrier = shoal::Barrier();
    barrier.timeout = 1min;
    EXPECT_OK(group.Run(barrier));
  });
}

TEST(ReleaseTest, Names) {
  using enum DType;
  std::string names;
  for (const DType dtype :
       {kBytes,   kBool,     kInt8,    kUint8,        kInt16,          kUint16,     kInt32,
        kUint32,  kInt64,    kUint64,  kFloat8E4M3Fn, kFloat8E4M3Fnuz, kFloat8E5M2, kFloat8E5M2Fnuz,
        kFloat16, kBFloat16, kFloat32, kFloat64,      kComplex32,      kComplex64,  kComplex128}) {
    names += shoal::NameOf(dtype) + (":" + std::to_string(shoal::SizeOf(dtype)) + " ");
  }
  EXPECT_EQ(names,
            "bytes:1 bool:1 int8:1 uint8:1 int16:2 uint16:2 int32:4 uint32:4 int64:8 uint64:8 "
            "float8_e4m3fn:1 float8_e4m3fnuz:1 float8_e5m2:1 float8_e5m2fnuz:1 float16:2 "
            "bfloat16:2 float32:4 float64:8 complex32:4 complex64:8 complex128:16 ");
  static_assert(shoal::DTypeOf<std::complex<float>>() == kComplex64);

  using enum shoal::Operation;
  names.clear();
  for (const auto operation : {kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather, kGather,
                               kScatter, kAllToAll, kBarrier, kSend, kReceive}) {
    names += shoal::NameOf(operation) + std::string(" ");
  }
  EXPECT_EQ(names,
            "all_reduce reduce reduce_scatter broadcast all_gather gather scatter all_to_all "
            "barrier send recv ");

  using enum shoal::Route;
  names.clear();
  for (const auto route : {kStaged, kInPlace, kHierarchical, kGloo, kNccl, kCudaIpc}) {
    names += shoal::NameOf(route) + std::string(" ");
  }
  EXPECT_EQ(names, "staged in_place hierarchical gloo nccl cuda_ipc ");
}

TEST(ReleaseTest, WorkAndBatches) {
  InGroup(2, [](ProcessGroup& group, int /*rank*/) {
    Ints data = {1};
    const shoal::Work work = group.Start(shoal::AllReduce(data));
    std::promise<absl::Status> in_callback;
    work.OnDone([&](const absl::Status& status) {
      in_callback.set_value(status.ok() ? group.Start(shoal::AllReduce(data)).Wait() : status);
    });
    EXPECT_OK(in_callback.get_future().get());
    EXPECT_TRUE(work.done());
    EXPECT_OK(work.Wait());
    EXPECT_THAT(data, ElementsAre(4));

    const auto twice = [&](ProcessGroup::Runner run) {
      const absl::Status status = run(shoal::AllReduce(data));
      return status.ok() ? run(shoal::AllReduce(data)) : status;
    };
    EXPECT_OK(group.RunBatch(twice));
    const shoal::Work batch = group.StartBatch(twice);
    std::promise<void> released;
    batch.ReleaseWhenDone([&] { released.set_value(); });
    EXPECT_OK(batch.Wait(1min));
    released.get_future().get();
    EXPECT_THAT(data, ElementsAre(64));
    EXPECT_OK(shoal::Work::Finished(absl::OkStatus()).Wait());
  });
}

TEST(ReleaseTest, Messages) {
  InGroup(2, [](ProcessGroup& group, int rank) {
    const Ints own = {rank + 1};
    Ints got(1);
    const shoal::Work receive = group.Receive(got, shoal::kAnySource, 7);
    EXPECT_TRUE(absl::IsDeadlineExceeded(receive.Wait(1ms)));
    EXPECT_OK(group.MonitoredBarrier(1min));
    EXPECT_OK(group.Send(own, 1 - rank, 7).Wait());
    EXPECT_OK(receive.Wait());
    EXPECT_EQ(receive.source(), 1 - rank);
    EXPECT_THAT(got, ElementsAre(2 - rank));
    EXPECT_OK(group.Send(got, 1 - rank).Wait());
    Ints back(1);
    EXPECT_OK(group.Receive(back, 1 - rank).Wait());
    EXPECT_EQ(back, own);
  });
}

TEST(ReleaseTest, MethodsHaveOneAddress) {
  const auto create = &ProcessGroup::Create;
  const auto receive = &ProcessGroup::Receive;
  const auto meet = &ProcessGroup::MonitoredBarrier;
  Fork(1, [&](shoal::FileStore& store, int rank) {
    const auto group = create(store, rank, 1, {}).value();
    EXPECT_OK(std::invoke(meet, *group, 1min, nullptr));
    Ints value = {5};
    EXPECT_OK(group->Send(value, 0).Wait());
    EXPECT_OK(std::invoke(receive, *group, value, 0, 0).Wait());
  });
}

TEST(ReleaseTest, WhatTheHeadersInclude) {
  EXPECT_EQ(shoal::TraitsOf(shoal::Operation::kScatter).givers, shoal::Holders::kRoot);
  EXPECT_EQ(shoal::TraitsOf(shoal::Operation::kScatter).takers, shoal::Holders::kAll);
  Fork(1, [](shoal::FileStore& /*store*/, int /*rank*/) {
    const std::shared_ptr<void> thread = shoal::ReserveCallbackThread().value();
    shoal::Transfer transfer(shoal::Operation::kSend, {}, 0, 0);
    EXPECT_FALSE(transfer.overdue());
    std::promise<bool> inner;
    bool in_callback = false;
    transfer.Then([&] {
      shoal::PostCallback([&] { inner.set_value(shoal::InCallback()); }, /*nested=*/true);
      in_callback = inner.get_future().get();
    });
    transfer.Finish(absl::OkStatus());
    shoal::StopCallbacks(Soon());
    EXPECT_TRUE(in_callback);
  });
}

TEST(ReleaseTest, LifeOfAGroup) {
  InGroup(1, [](ProcessGroup& group, int /*rank*/) {
    EXPECT_EQ(group.timeout(), 1min);
    group.SetTimeout(shoal::kForever);
    EXPECT_EQ(group.timeout(), shoal::Duration::max());
    EXPECT_OK(group.failure());
    group.Shutdown();
    group.Shutdown(1s);
    EXPECT_FALSE(group.Run(shoal::Barrier()).ok());
  });
  InGroup(2, [](ProcessGroup& group, int rank) {
    if (rank == 0) group.Abort("for a reason");
    EXPECT_THAT(group.Run(shoal::Barrier()).ToString(), HasSubstr("for a reason"));
    EXPECT_FALSE(group.failure().ok());
    group.Abort();
  });
  Fork(2, [](shoal::FileStore& store, int rank) {
    const auto group = ProcessGroup::Create(store, rank, 2, {.global_ranks = {4, 9}}).value();
    if (rank == 1) {
      EXPECT_OK(store.Wait({"over"}, Soon()));
      return;
    }
    std::vector<int> late;
    EXPECT_THAT(group->MonitoredBarrier(10ms, &late).ToString(), HasSubstr("rank 9"));
    EXPECT_THAT(late, ElementsAre(1));
    EXPECT_OK(store.Set("over", ""));
  });
}

TEST(ReleaseTest, SeveralMachines) {
  Fork(3, [](shoal::Store& store, int rank) {
    setenv("GLOO_SOCKET_IFNAME", "lo", 1);
    setenv("SHOAL_MACHINE", rank == 0 ? "a" : "b", 1);
    const auto group =
        ProcessGroup::Create(store, rank, 3, {.network = shoal::ConnectGloo}).value();
    Ints data = {rank + 1};
    EXPECT_OK(group->Run(shoal::AllReduce(data)));
    EXPECT_THAT(data, ElementsAre(6));
    EXPECT_THAT(RoutesOfAllReduce(group->traffic()), ElementsAre(shoal::Route::kHierarchical));
  });
}

class OwnStore : public shoal::Store {
 public:
  absl::Status Set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
    return absl::OkStatus();
  }
  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    if (!values_.contains(key)) return std::nullopt;
    return values_[key];
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

TEST(ReleaseTest, StoreOfOnesOwn) {
  Fork(1, [](shoal::Store& /*unused*/, int /*rank*/) {
    OwnStore store;
    const auto run = [&](int rank) {
      Ints data = {rank + 1};
      EXPECT_OK(ProcessGroup::Create(store, rank, 2).value()->Run(shoal::AllReduce(data)));
      EXPECT_THAT(data, ElementsAre(3));
    };
    const std::jthread other(run, 1);
    run(0);
  });
}

TEST(ReleaseTest, FileStore) {
  const std::string path = NewPath();
  std::unique_ptr<shoal::FileStore> store = shoal::FileStore::Open(path, 1, 30s).value();
  EXPECT_EQ(store->path(), path);
  EXPECT_EQ(store->world_size(), 1);
  EXPECT_OK(store->Set("text", "a"));
  EXPECT_OK(store->Append("text", "b"));
  EXPECT_EQ(store->Get("text", shoal::Deadline::Never()).value(), "ab");
  EXPECT_EQ(store->CompareSet("text", "ab", "c").value(), "c");
  EXPECT_EQ(store->Add("count", 2).value(), 2);
  EXPECT_EQ(store->Find("count").value(), "2");
  EXPECT_THAT(store->Keys().value(), ElementsAre("count", "text"));
  EXPECT_TRUE(store->Delete("text").value());
  EXPECT_TRUE(absl::IsDeadlineExceeded(store->Wait({"text"}, shoal::Deadline::After(1ms))));
  static_assert(shoal::FileStore::kMaxKeyBytes >= 64 << 10);
  static_assert(shoal::FileStore::kMaxValueBytes >= 64 << 20);
  store.reset();
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST(ReleaseTest, SharedBlocks) {
  Fork(2, [](shoal::FileStore& store, int rank) {
    if (rank == 1) {
      const std::string ticket = store.Get("ticket", Soon()).value();
      const shoal::BlockRef block = shoal::Import(ticket, shoal::Deadline::Never()).value();
      EXPECT_EQ(block->data[999], std::byte{7});
      EXPECT_TRUE(absl::IsFailedPrecondition(shoal::Import(ticket, Soon()).status()));
      EXPECT_EQ(shoal::GetAllocatorStats().imports, 1);
      EXPECT_OK(store.Set("over", ""));
      return;
    }
    shoal::BlockRef block = shoal::Allocate(1000).value();
    const shoal::Block& view = *block;
    EXPECT_EQ(view.size, 1000);
    EXPECT_EQ(view.gpu, shoal::kNoGpu);
    std::memset(view.data, 7, view.size);
    EXPECT_EQ(shoal::FindBlock(view.data + 1)->data, view.data);
    EXPECT_NE(shoal::Retain(view.data), nullptr);
    EXPECT_OK(store.Set("ticket", shoal::Export(view.data).value()));
    EXPECT_OK(shoal::AwaitImports(Soon()));
    EXPECT_OK(store.Wait({"over"}, Soon()));

    const shoal::AllocatorStats stats = shoal::GetAllocatorStats();
    EXPECT_THAT((std::array{stats.allocated_bytes, stats.peak_allocated_bytes}),
                Each(testing::Ge(1000)));
    EXPECT_THAT((std::array{stats.segments, stats.allocations, stats.exports}), Each(1));
    EXPECT_THAT((std::array{stats.lent_bytes, stats.imported_bytes, stats.imported_segments,
                            stats.cache_hits}),
                Each(0));
    block.reset();
    shoal::EmptyCache();
    EXPECT_LE(shoal::GetAllocatorStats().cached_bytes, stats.allocated_bytes);
  });
}

TEST(ReleaseTest, Streams) {
  Fork(1, [](shoal::Store& /*unused*/, int /*rank*/) {
    const shoal::Stream stream = shoal::Stream::Host();
    EXPECT_TRUE(shoal::CurrentStream().is_default());
    const shoal::StreamGuard guard(stream);
    EXPECT_EQ(shoal::ExchangeCurrentStream(stream).id(), stream.id());
    EXPECT_EQ(stream.gpu(), shoal::kNoGpu);
    EXPECT_FALSE(stream.inherited());

    std::promise<void> go;
    EXPECT_OK(stream.Enqueue([&] {
      go.get_future().get();
      return absl::OkStatus();
    }));
    const shoal::BlockRef block = shoal::Allocate(1, shoal::Memory()).value();
    EXPECT_OK(shoal::Copy(block->data, "x", 1, stream));
    shoal::RecordStream(block->data, stream);
    const shoal::Event event = stream.Record();
    EXPECT_FALSE(event.Query());
    EXPECT_TRUE(shoal::PendingWork().has_value());
    go.set_value();
    EXPECT_OK(shoal::Stream().Wait(event, Soon()));
    EXPECT_OK(event.Synchronize(Soon()));
    EXPECT_EQ(block->data[0], std::byte{'x'});
  });
}

TEST(ReleaseTest, GpuThatIsNotThereIsAnError) {
  Fork(1, [](shoal::Store& store, int /*rank*/) {
    EXPECT_FALSE(shoal::CudaGroup::Create(store, 0, 1, 999).ok());
    EXPECT_FALSE(shoal::Stream::Cuda(999).ok());
    EXPECT_FALSE(shoal::Allocate(1, shoal::Memory::OnGpu(999)).ok());
  });
}

// Needs two GPUs, or the double of their driver.
TEST(ReleaseOnGpuTest, GroupBlocksAndStreams) {
  Fork(2, [](shoal::Store& store, int rank) {
    const int gpu = rank;
    const auto group = shoal::CudaGroup::Create(store, rank, 2, gpu, {.timeout = 1min}).value();
    const shoal::Stream stream = shoal::Stream::Cuda(gpu, 0).value();
    const shoal::StreamGuard guard(shoal::Stream::FromCuda(gpu, stream.cuda_handle()));
    const shoal::Stream current = shoal::CurrentStream(gpu);

    const auto pinned = shoal::Allocate(2 * sizeof(float), shoal::Memory::Pinned(gpu)).value();
    const auto block = shoal::Allocate(pinned->size, shoal::Memory::OnGpu(gpu)).value();
    EXPECT_EQ(block->gpu, gpu);
    auto* const host = reinterpret_cast<float*>(pinned->data);
    auto* const device = reinterpret_cast<float*>(block->data);
    host[0] = static_cast<float>(rank + 1);
    EXPECT_OK(shoal::Copy(device, host, sizeof(float), current));
    EXPECT_OK(group->Run(shoal::AllReduce({device, 1})));
    EXPECT_OK(current.Wait(group->Start(shoal::AllReduce({device, 1})).value(), Soon()));

    const std::array<shoal::Message, 1> sends = {{{.buffer = {device, 1}, .peer = 1 - rank}}};
    const std::array<shoal::Message, 1> receives = {{{{device + 1, 1}, 1 - rank}}};
    const shoal::Event exchanged = group->Exchange(sends, receives).value();
    EXPECT_OK(exchanged.Synchronize(Soon()));
    EXPECT_OK(group->Synchronize());
    EXPECT_OK(shoal::Copy(host, device, block->size, current));
    const shoal::Event copied = current.Record();
    EXPECT_NE(copied.cuda_handle(), nullptr);
    EXPECT_OK(copied.Synchronize(Soon()));
    EXPECT_THAT((std::array{host[0], host[1]}), Each(6));
    EXPECT_THAT(RoutesOfAllReduce(group->traffic()), ElementsAre(shoal::Route::kNccl));

    EXPECT_OK(group->failure());
    EXPECT_OK(store.Set("done" + std::to_string(rank), ""));
    while (!store.Find("done" + std::to_string(1 - rank)).value()) std::this_thread::sleep_for(1ms);
    group->Abort();
    EXPECT_FALSE(group->failure().ok());
  });
}

}  // namespace
