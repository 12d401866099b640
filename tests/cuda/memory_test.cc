// CUDA streams, and the allocator's device and pinned blocks.

#include <csignal>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "tests/cc/blocks.h"
#include "tests/cc/groups.h"
#include "tests/cuda/gpus.h"

namespace shoal::testing {
namespace {

constexpr size_t kCount = 100'000;
constexpr size_t kBytes = kCount * sizeof(int);
constexpr auto kLongEnoughToGoWrong = std::chrono::milliseconds(30);

std::vector<int> Ints(int value) { return std::vector(kCount, value); }
BlockRef OnGpu(size_t bytes = kBytes) { return Allocate(bytes, Memory::OnGpu(0)).value(); }

std::string Pass(ProcessGroup& group, const BlockRef& block, int sender) {
  std::string ticket = group.rank() == sender ? Export(block->data).value() : "";
  size_t size = ticket.size();
  EXPECT_OK(group.Run(Broadcast({&size, 1}, sender)));
  ticket.resize(size);
  EXPECT_OK(group.Run(Broadcast(ticket, sender)));
  return ticket;
}

TEST(CudaStream, WaitsOnlyWhenToldTo) {
  InFreshProcess([] {
    const Stream first = Stream::Cuda(0).value();
    const Stream second = Stream::Cuda(0, -1).value();
    const BlockRef ones = Upload(Ints(1), 0);
    const BlockRef middle = Upload(Ints(2), 0);
    const BlockRef last = Upload(Ints(3), 0);
    Gate gate(first);
    ASSERT_OK(Copy(middle->data, ones->data, kBytes, first));
    const Event written = first.Record();
    EXPECT_EQ(Download<int>(middle), Ints(2));
    EXPECT_FALSE(written.Query());
    EXPECT_TRUE(
        absl::IsDeadlineExceeded(written.Synchronize(Deadline::After(kLongEnoughToGoWrong))));

    ASSERT_OK(second.Wait(written, Deadline::After({})));
    ASSERT_OK(Copy(last->data, middle->data, kBytes, second));
    std::this_thread::sleep_for(kLongEnoughToGoWrong);
    gate.Open();
    const Stream host = Stream::Host();
    ASSERT_OK(host.Wait(second.Record(), Patiently()));
    Finish(host);
    EXPECT_EQ(Download<int>(last), Ints(1));
  });
}

TEST(CudaStream, ReportsAFailedTaskAfterItAndNotBefore) {
  InFreshProcess([] {
    const Stream stream = Stream::Cuda(0).value();
    const Event before = stream.Record();
    ASSERT_OK(stream.Enqueue([] { return absl::UnknownError("planted"); }));
    EXPECT_THAT(stream.Record().Synchronize(Patiently()), FailsWith("planted"));
    EXPECT_OK(before.Synchronize(Patiently()));
  });
}

TEST(CudaStream, GuardsNestForEachDevice) {
  InFreshProcess([] {
    const Stream original = CurrentStream(0);
    const Stream outer = Stream::Cuda(0).value();
    EXPECT_EQ(original.cuda_handle(), nullptr);
    EXPECT_EQ(Stream::FromCuda(0, outer.cuda_handle()), outer);
    {
      const StreamGuard guard(outer);
      {
        const StreamGuard inner(original);
        EXPECT_EQ(CurrentStream(0), original);
      }
      const StreamGuard on_host(Stream::Host());
      EXPECT_EQ(CurrentStream(0), outer);
    }
    EXPECT_EQ(CurrentStream(0), original);
    EXPECT_TRUE(CurrentStream().is_default());
    EXPECT_THAT(Stream::Cuda(99).status(), FailsWith("there is no GPU 99"));
  });
}

TEST(DeviceBlock, StartsCudaOnlyOnTheGpuAskedFor) {
  const int last = CountGpus() - 1;
  ASSERT_GE(last, 0);
  RunGroup(1, [&](ProcessGroup& group) {
    ASSERT_OK(group.Run(AllReduce({Filled(kMiB, 1)->data, 8, DType::kInt8})));
    EmptyCache();
    ExpectOfDouble("CudaDoubleContexts", -1);
    EXPECT_EQ(Upload(Ints(1), last)->gpu, last);
    EmptyCache();
    ExpectOfDouble("CudaDoubleContexts", 1 << last);
  });
}

TEST(DeviceBlock, IsReusedOnlyAfterTheStreamsThatRecordedIt) {
  for (const bool recorded : {true, false}) {
    InFreshProcess([&] {
      const Stream stream = Stream::Cuda(0).value();
      const BlockRef result = OnGpu();
      BlockRef block = Upload(Ints(1), 0);
      const std::byte* const address = block->data;
      Gate gate(stream);
      ASSERT_OK(Copy(result->data, address, kBytes, stream));
      if (recorded) RecordStream(address + 5, stream);
      block.reset();
      Finish(CurrentStream(0));
      const BlockRef next = Upload(Ints(2), 0);
      gate.Open();
      Finish(stream);
      EXPECT_EQ(Download<int>(result), Ints(recorded ? 1 : 2));
      if (recorded) EXPECT_EQ(OnGpu()->data, address);
    });
  }
}

TEST(DeviceBlock, RecordingIgnoresForeignPointers) {
  InFreshProcess([] {
    const Stream stream = Stream::Cuda(0).value();
    const BlockRef own = OnGpu();
    cuda::Address foreign = 0;
    ASSERT_OK(SHOAL_CUDA(*cuda::Gpu::Get(0).value(), cuMemAlloc_v2, &foreign, kBytes));
    RecordStream(cuda::PointerTo(foreign), stream);
    RecordStream(nullptr, stream);
    EXPECT_EQ(FindBlock(cuda::PointerTo(foreign)), nullptr);
    EXPECT_THAT(Export(cuda::PointerTo(foreign)).status(), FailsWith("not Shoal's"));
  });
}

TEST(DeviceBlock, ShortageNamesTheBytesAndEmptyingFreesAll) {
  InFreshProcess([] {
    const absl::Status status = Allocate(size_t{1} << 42, Memory::OnGpu(0)).status();
    EXPECT_TRUE(absl::IsResourceExhausted(status));
    EXPECT_THAT(status, FailsWith("4398046511104 bytes", "GPU 0"));
    // The double has room for only one of these, so the cache must give way.
    for (const size_t mebibytes : {600, 700, 800}) OnGpu(mebibytes * kMiB);
    Finish(CurrentStream(0));
    EmptyCache();
    EXPECT_EQ(GetAllocatorStats().segments, 0);
    ExpectOfDouble("CudaDoubleAllocations", 0);
  });
}

TEST(DeviceBlock, ForkedChildGetsAnErrorAndPinsNothing) {
  InFreshProcess([] {
    BlockRef block = Upload(Ints(1), 0);
    InFreshProcess([&] {
      EXPECT_THAT(Allocate(1, Memory::OnGpu(0)).status(), FailsWith("forked"));
      block.reset();
      EmptyCache();
      EXPECT_TRUE(Holds(Filled(kMiB, 7), 7));
    });
    EXPECT_EQ(Download<int>(block), Ints(1));
  });
}

TEST(PinnedBlock, IsCopiedInTheBackgroundAndImportedWithoutCuda) {
  RunGroup(2, [](ProcessGroup& group) {
    BlockRef pinned;
    if (group.rank() == 0) {
      const Stream stream = Stream::Cuda(0).value();
      const BlockRef source = Upload(std::vector<char>(kBytes, 7), 0);
      pinned = Allocate(kBytes, Memory::Pinned(0)).value();
      Gate gate(stream);
      ASSERT_OK(Copy(pinned->data, source->data, kBytes, stream));  // Or this would wait.
      gate.Open();
      Finish(stream);
    }
    const std::string ticket = Pass(group, pinned, 0);
    if (group.rank() == 1) {
      EXPECT_TRUE(Holds(Import(ticket, Patiently()).value(), 7));
      ExpectOfDouble("CudaDoubleContexts", -1);
    }
    ASSERT_OK(group.Run(Barrier()));
  });
}

TEST(DeviceTicket, ReceiverWaitsForTheSendersWritesAndNoMore) {
  RunGroup(2, [](ProcessGroup& group) {
    const StreamGuard guard(Stream::Cuda(0).value());
    if (group.rank() == 1) {
      const std::string ticket = Pass(group, nullptr, 0);
      Pass(group, nullptr, 0);
      const BlockRef block = Import(ticket, Patiently()).value();
      ASSERT_OK(group.Run(Barrier()));
      EXPECT_EQ(Download<int>(block), Ints(2));
      ASSERT_OK(group.Run(Barrier()));
      return;
    }
    const BlockRef block = Upload(Ints(1), 0);
    const BlockRef twos = Upload(Ints(2), 0);
    Gate writing(CurrentStream(0));
    ASSERT_OK(Copy(block->data, twos->data, kBytes, CurrentStream(0)));
    Pass(group, block, 0);
    const Gate later(CurrentStream(0));
    Pass(group, twos, 0);
    ASSERT_OK(group.Run(Barrier()));
    std::this_thread::sleep_for(kLongEnoughToGoWrong);
    writing.Open();
    ASSERT_OK(group.Run(Barrier()));
  });
}

TEST(DeviceTicket, OwnerReusesOnlyAfterTheReceiversStream) {
  for (const bool recorded : {true, false}) {
    RunGroup(2, [&](ProcessGroup& group) {
      if (group.rank() == 0) {
        Pass(group, Upload(Ints(1), 0), 0);
        Finish(CurrentStream(0));
        ASSERT_OK(group.Run(Barrier()));
        EXPECT_EQ(GetAllocatorStats().lent_bytes > 0, recorded);
        const BlockRef next = Upload(Ints(2), 0);
        ASSERT_OK(group.Run(Barrier()));
        EXPECT_TRUE(Eventually([] { return GetAllocatorStats().lent_bytes == 0; }));
      } else {
        const Stream stream = Stream::Cuda(0).value();
        const BlockRef result = OnGpu();
        BlockRef block = Import(Pass(group, nullptr, 0), Patiently()).value();
        Gate gate(stream);
        ASSERT_OK(Copy(result->data, block->data, kBytes, stream));
        if (recorded) RecordStream(block->data, stream);
        block.reset();
        Finish(CurrentStream(0));
        EXPECT_EQ(GetAllocatorStats().imported_bytes > 0, recorded);
        ASSERT_OK(group.Run(Barrier()));
        ASSERT_OK(group.Run(Barrier()));
        gate.Open();
        Finish(stream);
        EXPECT_EQ(Download<int>(result), Ints(recorded ? 1 : 2));
      }
      ASSERT_OK(group.Run(Barrier()));
    });
  }
}

TEST(DeviceTicket, HandleIsOpenedOnceAndClosedBeforeItIsFreed) {
  RunGroup(3, [](ProcessGroup& group) {
    const int rank = group.rank();
    std::vector<BlockRef> blocks(2);
    std::string ticket;
    for (int i = 0; i < 2; ++i) {
      if (rank == 0) blocks[i] = Upload(Ints(i), 0);
      for (int sender = 0; sender < 3; ++sender) {  // Round the ring, and back to the owner.
        ticket = Pass(group, blocks[i], sender);
        if (rank == (sender + 1) % 3) blocks[i] = Import(ticket, Patiently()).value();
      }
    }
    for (int i = 0; i < 2; ++i) EXPECT_EQ(Download<int>(blocks[i]), Ints(i));
    ExpectOfDouble("CudaDoubleOpenHandles", rank == 0 ? 0 : 1);
    ASSERT_OK(group.Run(Barrier()));
    EXPECT_THAT(Import(ticket, Patiently()).status(), FailsWith("used already"));

    blocks.clear();
    Finish(CurrentStream(0));
    GetAllocatorStats();
    for (const bool owners_turn : {true, false, true}) {
      ASSERT_OK(group.Run(Barrier()));
      if (owners_turn == (rank == 0)) EmptyCache();  // The double aborts if that frees too soon.
    }
    ExpectOfDouble("CudaDoubleOpenHandles", 0);
    ExpectOfDouble("CudaDoubleAllocations", 0);
  });
}

TEST(DeviceTicket, WorksPastTheLimitOnEvents) {
  InFreshProcess([] {
    const BlockRef block = Upload(Ints(3), 0);
    std::vector<std::string> tickets(300);
    for (std::string& ticket : tickets) ticket = Export(block->data).value();
    for (const std::string& ticket : tickets) EXPECT_EQ(Import(ticket, Patiently()).value(), block);
    EXPECT_EQ(Download<int>(block), Ints(3));
  });
}

TEST(DeviceTicket, IsRefusedOnceTheOwnerHasDied) {
  RunGroup(2,
           [](ProcessGroup& group) {
             BlockRef block = group.rank() == 0 ? OnGpu() : nullptr;
             const std::string ticket = Pass(group, block, 0);
             if (group.rank() == 1) block = Import(ticket, Patiently()).value();
             ASSERT_OK(group.Run(Barrier()));
             if (group.rank() == 0) raise(SIGKILL);
             EXPECT_THAT(group.Run(Barrier()), FailsWith("rank 0 has died"));
             EXPECT_TRUE(Eventually(
                 [&] { return !Import(Export(block->data).value(), Patiently()).ok(); }));
             EXPECT_THAT(Import(Export(block->data).value(), Patiently()).status(),
                         FailsWith("can't outlive"));
           },
           {0});
}

}  // namespace
}  // namespace shoal::testing
