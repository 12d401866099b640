// The order of callbacks, and of the calls that they issue.

#include "base/callbacks.h"

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "backend/process_group.h"
#include "backend/reservation.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

using ::testing::ElementsAre;
using enum CallbackQueue::Order;

// Callbacks hold a copy, as the waiter may be gone before `set_value` returns.
class Signal {
 public:
  void Set() const { promise_->set_value(); }
  void Wait() const { future_.wait(); }

 private:
  std::shared_ptr<std::promise<void>> promise_ = std::make_shared<std::promise<void>>();
  std::shared_future<void> future_ = promise_->get_future().share();
};

TEST(CallbackQueue, CallbacksRunAsRegisteredButMessagesDoNotWaitForThem) {
  const CallbackQueue queue;
  std::vector<int> ran;
  const Signal message_ran;
  const Signal last_ran;
  const CallbackQueue::Handle first = *queue.Register(kAsRegistered);
  CallbackQueue::Post(*queue.Register(kAsRegistered), [&, last_ran] {
    ran.push_back(2);
    last_ran.Set();
  });
  CallbackQueue::Post(*queue.Register(kAnyTime), [&, message_ran] {
    ran.push_back(0);
    message_ran.Set();
  });
  message_ran.Wait();
  EXPECT_FALSE(queue.IsIdle());
  CallbackQueue::Post(first, [&] { ran.push_back(1); });
  last_ran.Wait();
  EXPECT_THAT(ran, ElementsAre(0, 1, 2));
}

TEST(CallbackQueue, NestedCallbackKeepsItsParentsPlace) {
  const CallbackQueue queue;
  std::vector<int> ran;
  CallbackQueue::Handle nested;
  const Signal parent_ran;
  const Signal last_ran;
  CallbackQueue::Post(*queue.Register(kAsReady), [&, parent_ran] {
    nested = *queue.Register(kAsReady);
    parent_ran.Set();
  });
  CallbackQueue::Post(*queue.Register(kAsReady), [&, last_ran] {
    ran.push_back(2);
    last_ran.Set();
  });
  parent_ran.Wait();
  ASSERT_OK(DrainCallbacks(/*stop=*/false));
  CallbackQueue::Post(nested, [&] { ran.push_back(1); });
  last_ran.Wait();
  EXPECT_THAT(ran, ElementsAre(1, 2));
}

TEST(CallbackQueue, LongChainOfNestedCallbacksEnds) {
  const CallbackQueue queue;
  std::function<void(int)> link = [&](int left) {
    if (left > 0) CallbackQueue::Post(*queue.Register(kAsReady), [&, left] { link(left - 1); });
  };
  link(5000);
  const Signal last_ran;
  CallbackQueue::Post(*queue.Register(kAsReady), [last_ran] { last_ran.Set(); });
  last_ran.Wait();
  ASSERT_OK(DrainCallbacks(/*stop=*/false));
  EXPECT_TRUE(queue.IsIdle());
}

TEST(CallbackQueue, CallbackThatWasRegisteredRunsAfterItsQueueIsDestroyed) {
  const CallbackQueue::Handle entry = CallbackQueue().Register(kAsReady).value();
  const Signal ran;
  CallbackQueue::Post(entry, [ran] { ran.Set(); });
  ran.Wait();
}

int Total(ProcessGroup& group, int value) {
  EXPECT_OK(group.Run(AllReduce({&value, 1})));
  return value;
}

TEST(Reservation, CallsOfAnotherThreadTakeTheReservedPosition) {
  RunGroup(3, [](ProcessGroup& group) {
    for (int round = 0; round < 50; ++round) {
      auto reservation = std::make_unique<Reservation>();
      group.Reserve(*reservation);
      std::thread callback([&] {
        if (round % 3 == group.rank()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        reservation->Use([&] { EXPECT_EQ(Total(group, 1), 3); });
        reservation.reset();
      });
      EXPECT_EQ(Total(group, 100), 300);
      callback.join();
    }
  });
}

TEST(Reservation, DoesNotHoldUpTheCallsOfAFailedGroup) {
  RunGroup(1, [](ProcessGroup& group) {
    Reservation reservation;
    group.Reserve(reservation);
    const Work work = group.Start(Barrier());
    EXPECT_FALSE(work.done());
    group.Abort();
    EXPECT_THAT(work.Wait(), FailsWith("aborted"));
  });
}

// Rank 0's barrier is queued behind a reservation that is never released, so rank 1 times out.
void AfterAPeersTimeout(const std::function<void(ProcessGroup&, const Work&)>& check) {
  RunGroup(2, [&](ProcessGroup& group) {
    Collective barrier = Barrier();
    if (group.rank() == 1) {
      barrier.timeout = std::chrono::milliseconds(50);
      EXPECT_THAT(group.Run(barrier), FailsWith("rank 0"));
      return;
    }
    Reservation reservation;
    group.Reserve(reservation);
    check(group, group.Start(barrier));
  });
}

TEST(Reservation, DoesNotHoldUpAWaitOnceAPeerHasFailedTheGroup) {
  AfterAPeersTimeout(
      [](ProcessGroup&, const Work& work) { EXPECT_THAT(work.Wait(), FailsWith("rank 0")); });
}

TEST(Reservation, DoesNotHoldUpAShutdownOnceAPeerHasFailedTheGroup) {
  AfterAPeersTimeout([](ProcessGroup& group, const Work& work) {
    group.Shutdown();
    EXPECT_THAT(work.Wait(), FailsWith("rank 0"));
  });
}

}  // namespace
}  // namespace shoal::testing
