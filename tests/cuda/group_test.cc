// CudaGroup, on each of its routes.

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "backend/cuda/cuda_group.h"
#include "backend/cuda/route_choice.h"
#include "backend/cuda/staging.h"
#include "collectives/cuda_ipc/image.h"
#include "rendezvous/file_store.h"
#include "tests/cc/cases.h"
#include "tests/cc/groups.h"
#include "tests/cuda/gpus.h"

namespace shoal::testing {
namespace {

struct GpuPlacing {
  const char* name;
  int size;
  bool one_gpu;
  bool ipc;
  Route route;  // Of a small all_reduce.

  friend std::ostream& operator<<(std::ostream& out, const GpuPlacing& p) { return out << p.name; }
};

struct Rank {
  CudaGroup& group;
  int rank;
  int size;
  int gpu;

  std::set<Route> Routes() const {
    std::set<Route> routes;
    for (const Traffic& row : group.traffic()) routes.insert(row.route);
    return routes;
  }

  BlockRef Floats(float value, size_t count = 1000) const {
    return Upload(std::vector(count, value), gpu);
  }
};

Buffer Whole(const BlockRef& block, DType dtype = DType::kFloat32) {
  return {block->data, block->size / SizeOf(dtype), dtype};
}

absl::Status RunToEnd(CudaGroup& group, const Collective& collective) {
  const absl::StatusOr<Event> end = group.Start(collective);
  return end.ok() ? end->Synchronize(Patiently()) : end.status();
}

// Runs a case on a copy of its memory.
void CheckCase(const Rank& self, const CaseSpec& spec) {
  const Case c(spec, self.rank, self.size);
  const BlockRef block = Upload(std::vector(c.memory().begin(), c.memory().end()), self.gpu);
  Collective collective = c.collective();
  std::vector<Buffer> inputs(collective.input.list.begin(), collective.input.list.end());
  std::vector<Buffer> outputs(collective.output.list.begin(), collective.output.list.end());
  const auto move = [&](Buffer& buffer) {
    if (buffer.data == nullptr) return;
    buffer.data = block->data + (buffer.data - reinterpret_cast<std::byte*>(c.memory().data()));
  };
  std::ranges::for_each(inputs, move);
  std::ranges::for_each(outputs, move);
  move(collective.input.whole);
  move(collective.output.whole);
  collective.input.list = inputs;
  collective.output.list = outputs;
  ASSERT_OK(self.group.Run(collective)) << spec.ToString();
  std::ranges::copy(Download<float>(block), c.memory().begin());
  EXPECT_TRUE(c.Right());
}

class CudaGroupTest : public ::testing::TestWithParam<GpuPlacing> {
 protected:
  void SetUp() override {
    const GpuPlacing& placing = GetParam();
    ASSERT_GT(CountGpus(), 0);
    // With three ranks, the real NCCL may add in another order than the cases do.
    size_ = kOnDouble || placing.one_gpu ? placing.size : std::min(placing.size, 2);
    if (!placing.one_gpu && size_ > CountGpus()) GTEST_SKIP() << "needs " << size_ << " GPUs";
    if (placing.ipc && cuda_ipc::Image() == nullptr) GTEST_SKIP() << "built without nvcc";
  }

  void RunOnGpus(const std::function<void(const Rank&)>& body, const std::set<int>& killed = {}) {
    const auto run = [&, path = FreshPath()](int rank) {
      setenv("SHOAL_CUDA_IPC", GetParam().ipc ? "1" : "0", 1);
      const int gpu = GetParam().one_gpu ? 0 : size_ - 1 - rank;
      const auto store = FileStore::Open(path, size_);
      const auto group = CudaGroup::Create(**store, rank, size_, gpu, {.timeout = kTestTimeout});
      ASSERT_OK(group);
      const StreamGuard guard(Stream::Cuda(gpu).value());
      body({**group, rank, size_, gpu});
      ExpectOfDouble("CudaDoubleContexts", 1 << gpu);
    };
    RunProcesses(size_, run, killed);
  }

  int size_ = 0;
};

TEST_P(CudaGroupTest, EveryOperationIsRight) {
  RunOnGpus([](const Rank& self) {
    CheckCase(self, {Operation::kAllReduce, 5});
    EXPECT_EQ(self.Routes(), std::set{GetParam().route});
    for (const Operation operation : kCollectives) {
      for (const size_t count : {0, 1, 1001}) {
        CheckCase(self, {operation, count, self.size - 1, false});
        CheckCase(self, {operation, count, 0, true, false, static_cast<uint32_t>(count)});
      }
    }
    for (const size_t count : {50'001, 262'144, 262'145}) {  // Two steps, a full slot, and more.
      CheckCase(self, {Operation::kAllReduce, count});
    }
    EXPECT_OK(self.group.Synchronize());
  });
}

TEST_P(CudaGroupTest, TakesWhatNcclCannot) {
  RunOnGpus([](const Rank& self) {
    const BlockRef bits = Upload(std::vector<int16_t>(3, 1 << self.rank), self.gpu);
    ASSERT_OK(self.group.Run(AllReduce(Whole(bits, DType::kInt16), ReduceOp::kBitOr)));
    EXPECT_EQ(Download<int16_t>(bits), std::vector<int16_t>(3, (1 << self.size) - 1));

    std::vector<float> ranks(self.size);
    std::iota(ranks.begin(), ranks.end(), 0);
    const BlockRef all = self.Floats(self.rank, self.size);
    ASSERT_OK(self.group.Run(AllToAll(Whole(all), Whole(all))));
    EXPECT_EQ(Download<float>(all), ranks);

    // Only one rank passes a list, and only the first gathers from its own part.
    for (const bool in_place : {true, false}) {
      const BlockRef output = self.Floats(self.rank, self.size);
      const BlockRef input = in_place ? output : self.Floats(self.rank, 1);
      std::vector<Buffer> list;
      for (int r = 0; r < self.size; ++r)
        list.emplace_back(output->data + 4 * r, 1, DType::kFloat32);
      ASSERT_OK(self.group.Run(AllGather({input->data, 1, DType::kFloat32},
                                         self.rank == 0 ? Parts(list) : Parts(Whole(output)))));
      EXPECT_EQ(Download<float>(output), ranks);
    }
  });
}

TEST_P(CudaGroupTest, FollowsTheCallersStreamAndKeepsDroppedBlocks) {
  RunOnGpus([](const Rank& self) {
    const BlockRef ones = self.Floats(1);
    const BlockRef output = self.Floats(0);
    BlockRef input = self.Floats(100);
    const Stream other = Stream::Cuda(self.gpu).value();
    Gate gate(other);
    const std::jthread opener([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      gate.Open();
    });
    ASSERT_OK(Copy(input->data, ones->data, ones->size, other));
    Event end;
    {
      const StreamGuard guard(other);
      end = self.group.Start(AllReduce(Whole(input), Whole(output))).value();
    }
    input.reset();
    Finish(CurrentStream(self.gpu));
    const bool running = !end.Query();
    const uint64_t allocated = GetAllocatorStats().allocated_bytes;
    if (running && !end.Query()) EXPECT_GE(allocated, 3 * ones->size);
    ASSERT_OK(end.Synchronize(Patiently()));
    EXPECT_EQ(Download<float>(output), std::vector<float>(1000, self.size));
  });
}

TEST_P(CudaGroupTest, ReducesABlockThatAnotherProcessOwns) {
  RunOnGpus([](const Rank& self) {
    // Ranks on their own GPUs can use only their own blocks.
    const int owner = GetParam().one_gpu ? (self.rank + 1) % self.size : self.rank;
    const BlockRef own = self.Floats(self.rank + 1);
    const std::string ticket = Export(own->data).value();
    const BlockRef sent = Upload(std::vector(ticket.begin(), ticket.end()), self.gpu);
    const BlockRef tickets = Upload(std::vector<char>(ticket.size() * self.size), self.gpu);
    ASSERT_OK(self.group.Run(AllGather(Whole(sent, DType::kBytes), Whole(tickets, DType::kBytes))));
    const std::vector<char> all = Download<char>(tickets);
    const BlockRef imported =
        Import({&all[owner * ticket.size()], ticket.size()}, Patiently()).value();
    ASSERT_OK(self.group.Run(AllReduce(Whole(imported))));
    ASSERT_OK(self.group.Synchronize());
    ASSERT_OK(RunToEnd(self.group, Barrier()));
    EXPECT_EQ(Download<float>(own), std::vector<float>(1000, self.size * (self.size + 1) / 2.0F));
  });
}

TEST_P(CudaGroupTest, ExchangesAroundARing) {
  RunOnGpus([](const Rank& self) {
    const int before = (self.rank + self.size - 1) % self.size;
    const BlockRef sent = self.Floats(self.rank, 300'000);
    const BlockRef received = self.Floats(-1, 300'000);
    const auto end =
        self.group.Exchange({{Whole(sent), (self.rank + 1) % self.size}, {{}, self.rank}},
                            {{Whole(received), before}, {{}, self.rank}});
    ASSERT_OK(end);
    ASSERT_OK(end->Synchronize(Patiently()));
    EXPECT_EQ(Download<float>(received), std::vector<float>(300'000, before));
    EXPECT_THAT(self.group.Exchange({{Whole(sent), self.size}}, {}).status(),
                FailsWith("has no rank"));
    EXPECT_THAT(self.group.Run(Broadcast(Whole(sent), -1)), FailsWith("the root is -1"));
    EXPECT_OK(RunToEnd(self.group, Barrier()));
  });
}

TEST_P(CudaGroupTest, CountsEachCallOnce) {
  RunOnGpus([](const Rank& self) {
    const size_t count = StagedCommunicator::kChunkBytes / sizeof(float) + 1;
    const BlockRef block = self.Floats(1, count);
    const BlockRef received = self.Floats(0, 5);
    ASSERT_OK(self.group.Run(Broadcast(Whole(block), 0)));
    ASSERT_OK(self.group.Exchange({{{block->data, 5, DType::kFloat32}, self.rank}},
                                  {{Whole(received), self.rank}}));
    ASSERT_OK(self.group.Synchronize());
    std::vector<std::tuple<Operation, uint64_t, uint64_t>> rows;
    for (const Traffic& row : self.group.traffic()) {
      rows.emplace_back(row.operation, row.calls, row.bytes);
    }
    EXPECT_THAT(rows, ::testing::ElementsAre(std::tuple(Operation::kBroadcast, 1, block->size),
                                             std::tuple(Operation::kSend, 1, 20),
                                             std::tuple(Operation::kReceive, 1, 20)));
  });
}

class StagingTest : public CudaGroupTest {};

TEST_P(StagingTest, EveryOperationIsRightInChunks) {
  RunOnGpus([](const Rank& self) {
    for (const Operation operation : kCollectives) {
      if (operation == Operation::kBarrier) continue;
      // More chunks than places, and a last one that is not full.
      const size_t parts = TraitsOf(operation).uniform() ? 1 : self.size;
      const size_t count = 2 * StagedCommunicator::kChunkBytes / sizeof(float) / parts + 1001;
      CheckCase(self, {operation, count, 1, /*uneven=*/true, false, 7});
    }
  });
}

TEST_P(StagingTest, InPlaceAllToAllIsRightInChunks) {
  RunOnGpus([](const Rank& self) {
    const size_t count = StagedCommunicator::kChunkBytes / sizeof(int) + 3;
    std::vector<int> given(count * self.size);
    std::vector<int> expected(given.size());
    const auto value = [&](int from, int to, size_t at) { return (at * 4 + from) * 4 + to; };
    for (size_t i = 0; i < given.size(); ++i) {
      given[i] = value(self.rank, i / count, i % count);
      expected[i] = value(i / count, self.rank, i % count);
    }
    const BlockRef all = Upload(given, self.gpu);
    ASSERT_OK(self.group.Run(AllToAll(Whole(all, DType::kInt32), Whole(all, DType::kInt32))));
    EXPECT_TRUE(Download<int>(all) == expected);
  });
}

TEST_P(StagingTest, PinnedMemoryIsBoundedAndReused) {
  RunOnGpus([](const Rank& self) {
    const BlockRef block = self.Floats(1, 12 * StagedCommunicator::kChunkBytes / sizeof(float));
    ASSERT_OK(self.group.Run(AllReduce(Whole(block))));
    Finish(CurrentStream(self.gpu));
    const AllocatorStats first = GetAllocatorStats();
    for (int call = 0; call < 3; ++call) {
      ASSERT_OK(self.group.Run(AllReduce(Whole(block))));
      Finish(CurrentStream(self.gpu));
    }
    const AllocatorStats last = GetAllocatorStats();
    EXPECT_LE(last.peak_allocated_bytes, block->size + 4 * StagedCommunicator::kChunkBytes);
    EXPECT_EQ(last.cache_hits - first.cache_hits, last.allocations - first.allocations);
  });
}

TEST_P(StagingTest, SharingIsSaidOnce) {
  ::testing::internal::CaptureStderr();
  RunOnGpus([](const Rank&) {});
  const std::string said = ::testing::internal::GetCapturedStderr();
  EXPECT_THAT(said, ::testing::HasSubstr("rank 0 and rank 1 share a GPU"));
  EXPECT_EQ(said.find("share a GPU"), said.rfind("share a GPU"));
}

TEST(RouteChoiceTest, PrefersTheKernelThenNcclThenTheHost) {
  constexpr GpuLinks kBoth = {.nccl = true, .ipc = true};
  const GpuCallFacts small = {Operation::kAllReduce, DType::kFloat32, ReduceOp::kSum, 1024};
  const auto with = [&](auto field, auto value) {
    GpuCallFacts facts = small;
    facts.*field = value;
    return facts;
  };
  EXPECT_EQ(ChooseRoute(kBoth, small), Route::kCudaIpc);
  EXPECT_EQ(ChooseRoute({.nccl = true}, small), Route::kNccl);
  EXPECT_EQ(ChooseRoute({}, small), Route::kStaged);
  EXPECT_EQ(ChooseRoute(kBoth, with(&GpuCallFacts::deferred, true)), Route::kNccl);
  EXPECT_EQ(ChooseRoute(kBoth, with(&GpuCallFacts::op, ReduceOp::kMax)), Route::kNccl);
  EXPECT_EQ(ChooseRoute(kBoth, with(&GpuCallFacts::part_bytes, 2U << 20)), Route::kNccl);
  EXPECT_EQ(ChooseRoute(kBoth, with(&GpuCallFacts::tangled, true)), Route::kStaged);
  EXPECT_EQ(ChooseRoute({.nccl = true}, with(&GpuCallFacts::nccl_lacks, true)), Route::kStaged);
  EXPECT_EQ(ChooseRoute(kBoth, {Operation::kSend}), Route::kNccl);
}

class CudaFaultTest : public CudaGroupTest {};

TEST_P(CudaFaultTest, DisagreementNamesTheCallsAndChangesNothing) {
  RunOnGpus([](const Rank& self) {
    const BlockRef block = self.Floats(1, 5 + (self.rank == 1));
    EXPECT_THAT(self.group.Run(AllReduce(Whole(block))),
                FailsWith("disagree", "rank 1: all_reduce(6 x float32"));
    EXPECT_THAT(Download<float>(block), ::testing::Each(1));
    EXPECT_THAT(self.group.Run(Barrier()), FailsWith("disagree"));
  });
  RunOnGpus([](const Rank& self) {
    const BlockRef block = self.Floats(1, 5 + self.rank);
    if (self.rank == 0) self.group.Exchange({{Whole(block), 1}}, {}).IgnoreError();
    if (self.rank == 1) self.group.Exchange({}, {{Whole(block), 0}}).IgnoreError();
    EXPECT_THAT(self.group.Run(Barrier()),
                FailsWith("rank 0: send(5 x float32)", "rank 1: recv(6 x float32)"));
  });
}

TEST_P(CudaFaultTest, DeathIsNamedBeforeACallAndWithinOne) {
  for (const bool within : {false, true}) {
    RunOnGpus(
        [&](const Rank& self) {
          const BlockRef block = self.Floats(1);
          if (self.rank != 1) {
            EXPECT_THAT(RunToEnd(self.group, AllReduce(Whole(block))),
                        FailsWith("rank 1 has died"));
            return;
          }
          if (!within) raise(SIGKILL);
          const Gate never(CurrentStream(self.gpu));
          const std::jthread killer([] {
            std::this_thread::sleep_for(std::chrono::milliseconds(100));
            raise(SIGKILL);
          });
          self.group.Start(AllReduce(Whole(block))).IgnoreError();
        },
        {1});
  }
}

TEST_P(CudaFaultTest, StalledGpuEndsInATimeout) {
  RunOnGpus([](const Rank& self) {
    const BlockRef block = self.Floats(1);
    ASSERT_OK(RunToEnd(self.group, AllReduce(Whole(block))));
    self.group.Run(Barrier()).IgnoreError();  // So that no timeout ends a peer's first call.
    std::optional<Gate> stall;
    if (self.rank == 1) stall.emplace(CurrentStream(self.gpu));
    Collective collective = AllReduce(Whole(block));
    collective.timeout = std::chrono::milliseconds(300);
    absl::StatusOr<Event> end = self.group.Start(collective);
    while (stall && end.ok() && self.group.failure().ok()) std::this_thread::yield();
    stall.reset();
    EXPECT_THAT(end.ok() ? end->Synchronize(Patiently()) : end.status(), FailsWith("timed out"));
  });
}

TEST_P(CudaFaultTest, AbortEndsQueuedWorkOnEveryRank) {
  RunOnGpus([](const Rank& self) {
    const BlockRef block = self.Floats(1);
    std::optional<Gate> stall;
    if (self.rank == 1) stall.emplace(CurrentStream(self.gpu));
    const std::jthread aborter([&] {
      if (self.rank != 1) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      self.group.Abort();
      stall.reset();
    });
    EXPECT_THAT(RunToEnd(self.group, AllReduce(Whole(block))), FailsWith("rank 1: aborted"));
  });
}

constexpr GpuPlacing kAlone = {"NcclAlone", 1, false, false, Route::kNccl};
constexpr GpuPlacing kNccl = {"Nccl", 3, false, false, Route::kNccl};
constexpr GpuPlacing kIpc = {"IpcAndNccl", 3, false, true, Route::kCudaIpc};
constexpr GpuPlacing kStaged = {"OneGpu", 3, true, false, Route::kStaged};
constexpr GpuPlacing kIpcStaged = {"IpcOnOneGpu", 3, true, true, Route::kCudaIpc};

INSTANTIATE_TEST_SUITE_P(All, CudaGroupTest,
                         ::testing::Values(kAlone, kNccl, kIpc, kStaged, kIpcStaged),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(All, StagingTest, ::testing::Values(kStaged),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(All, CudaFaultTest, ::testing::Values(kNccl, kIpc, kStaged, kIpcStaged),
                         ::testing::PrintToStringParamName());

// Faults that only the double can plant. The GPU bundle leaves these out.
class PlantedFaultTest : public CudaGroupTest {};

TEST_P(PlantedFaultTest, IpcGivesWayToNcclIfItCannotWork) {
  for (const char* fault : {"wrong_values", "no_peer_access"}) {
    setenv("CUDA_DOUBLE_FAULT", fault, 1);
    ::testing::internal::CaptureStderr();
    RunOnGpus([](const Rank& self) {
      CheckCase(self, {Operation::kAllReduce, 5});
      EXPECT_EQ(self.Routes(), std::set{Route::kNccl});
    });
    EXPECT_THAT(::testing::internal::GetCapturedStderr(),
                ::testing::HasSubstr("does without SHOAL_CUDA_IPC, because of rank 0"));
    unsetenv("CUDA_DOUBLE_FAULT");
  }
}

TEST_P(PlantedFaultTest, AsynchronousErrorReachesEveryRank) {
  RunOnGpus([](const Rank& self) {
    if (self.rank == 2) {
      setenv("CUDA_DOUBLE_FAULT", "nccl_error", 1);
      while (self.group.failure().ok()) std::this_thread::yield();
    }
    EXPECT_THAT(RunToEnd(self.group, Barrier()), FailsWith("rank 2: NCCL failed"));
  });
}

INSTANTIATE_TEST_SUITE_P(Double, PlantedFaultTest, ::testing::Values(kIpc),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace shoal::testing
