#include "stream/stream.h"

#include <atomic>
#include <numeric>
#include <thread>
#include <vector>

#include "base/interrupt.h"
#include "tests/cc/gate.h"
#include "tests/cc/ranks.h"

namespace shoal::testing {
namespace {

Task Does(std::function<void()> action) {
  return [action = std::move(action)] {
    action();
    return absl::OkStatus();
  };
}

TEST(Stream, DefaultRunsAtOnce) {
  bool ran = false;
  EXPECT_OK(Stream().Enqueue(Does([&] { ran = true; })));
  EXPECT_TRUE(ran);
  EXPECT_TRUE(Stream().Record().Query());
  EXPECT_TRUE(absl::IsAborted(Stream().Enqueue([] { return absl::AbortedError("no"); })));
}

TEST(Stream, RunsInOrderAndOutlivesItsHandle) {
  std::vector<int> order;
  Event done;
  {
    const Stream stream = Stream::Host();
    const Gate gate(stream);
    for (int i = 0; i < 1000; ++i) ASSERT_OK(stream.Enqueue(Does([&, i] { order.push_back(i); })));
    done = stream.Record();
    EXPECT_FALSE(done.Query());
  }
  ASSERT_OK(done.Synchronize(Patiently()));
  std::vector<int> expected(1000);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(order, expected);
}

TEST(Stream, WaitsForAnotherOnlyWhenTold) {
  const Stream first = Stream::Host();
  const Stream second = Stream::Host();
  int value = 0;
  Gate gate(first);
  ASSERT_OK(first.Enqueue(Does([&] { value = 3; })));
  ASSERT_OK(second.Enqueue(Does([] {})));
  ASSERT_OK(second.Record().Synchronize(Patiently()));

  ASSERT_OK(second.Wait(first.Record(), Patiently()));
  ASSERT_OK(second.Enqueue(Does([&] { value *= 2; })));
  EXPECT_TRUE(absl::IsDeadlineExceeded(
      second.Record().Synchronize(Deadline::After(std::chrono::milliseconds(20)))));
  gate.Open();
  ASSERT_OK(Stream().Wait(second.Record(), Patiently()));
  EXPECT_EQ(value, 6);
}

TEST(Stream, FailureReachesLaterEventsAndStreams) {
  const Stream stream = Stream::Host();
  ASSERT_OK(stream.Enqueue(Does([] {})));
  const Event before = stream.Record();
  ASSERT_OK(stream.Enqueue([] { return absl::DataLossError("first"); }));
  ASSERT_OK(stream.Enqueue([] { return absl::AbortedError("second"); }));
  EXPECT_EQ(stream.Record().Synchronize(Patiently()), absl::DataLossError("first"));
  EXPECT_OK(before.Synchronize(Patiently()));

  const Stream other = Stream::Host();
  ASSERT_OK(other.Wait(stream.Record(), Patiently()));
  EXPECT_EQ(other.Record().Synchronize(Patiently()), absl::DataLossError("first"));
  const StreamGuard guard(stream);
  EXPECT_TRUE(PendingWork().has_value());
}

TEST(Stream, GuardsNestAndBelongToOneThread) {
  const Stream outer = Stream::Host();
  const Stream inner = Stream::Host();
  {
    const StreamGuard outer_guard(outer);
    {
      const StreamGuard inner_guard(inner);
      EXPECT_EQ(CurrentStream(), inner);
      std::thread([] { EXPECT_TRUE(CurrentStream().is_default()); }).join();
    }
    EXPECT_EQ(CurrentStream(), outer);
  }
  EXPECT_TRUE(CurrentStream().is_default());
}

TEST(Stream, PendingWorkIsTheCurrentStreams) {
  const Stream stream = Stream::Host();
  Gate gate(stream);
  EXPECT_FALSE(PendingWork().has_value());
  const StreamGuard guard(stream);
  const std::optional<Event> pending = PendingWork();
  ASSERT_TRUE(pending.has_value());
  gate.Open();
  EXPECT_OK(pending.value_or(Event()).Synchronize(Patiently()));
  EXPECT_FALSE(PendingWork().has_value());
}

TEST(Stream, InterruptEndsAWait) {
  const Stream stream = Stream::Host();
  const Gate gate(stream);
  SetInterruptCheck([] { return true; });
  EXPECT_TRUE(absl::IsCancelled(stream.Record().Synchronize(Patiently())));
  SetInterruptCheck(nullptr);
}

TEST(Stream, ForkedChildGetsErrorsAndNoHang) {
  const Stream stream = Stream::Host();
  const Gate gate(stream);
  const StreamGuard guard(stream);
  RunProcesses(1, [&](int) {
    EXPECT_TRUE(CurrentStream().is_default());
    EXPECT_FALSE(PendingWork().has_value());
    EXPECT_TRUE(absl::IsFailedPrecondition(stream.Enqueue(Does([] {}))));
    EXPECT_TRUE(absl::IsFailedPrecondition(stream.Record().Synchronize(Patiently())));
  });
}

}  // namespace
}  // namespace shoal::testing
