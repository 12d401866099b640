// FileStore's operations, and who removes its file. Faults are in file_store_faults_test.cc.

#include "rendezvous/file_store.h"

#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "base/interrupt.h"
#include "gmock/gmock.h"
#include "rendezvous/file_watch.h"
#include "tests/cc/ranks.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::RunProcesses;

Deadline Soon() { return Deadline::After(60s); }

class FileStoreTest : public ::testing::Test {
 protected:
  std::unique_ptr<FileStore> Open(int world_size) {
    return FileStore::Open(path_, world_size).value();
  }

  const std::string path_ = testing::FreshPath();
};

TEST_F(FileStoreTest, KeepsAnyBytes) {
  const auto writer = Open(2);
  const auto reader = Open(2);
  const std::string key("a\0\xff", 3);
  EXPECT_EQ(reader->Find(key).value(), std::nullopt);
  ASSERT_OK(writer->Set(key, "old"));
  ASSERT_OK(writer->Set(key, key));
  ASSERT_OK(writer->Set("", ""));
  ASSERT_OK(writer->Append("list", "x"));
  ASSERT_OK(reader->Append("list", "y"));
  EXPECT_EQ(reader->Find(key).value(), key);
  EXPECT_EQ(reader->Get("", Deadline::After(0s)).value(), "");
  EXPECT_EQ(writer->Find("list").value(), "xy");
  EXPECT_THAT(reader->Keys().value(), ElementsAre("", key, "list"));
  EXPECT_TRUE(reader->Delete(key).value());
  EXPECT_FALSE(writer->Delete(key).value());
  EXPECT_THAT(writer->Keys().value(), ElementsAre("", "list"));
}

TEST_F(FileStoreTest, AddsDecimalText) {
  const auto store = Open(1);
  EXPECT_EQ(store->Add("n", 0).value(), 0);
  EXPECT_EQ(store->Find("n").value(), "0");
  EXPECT_EQ(store->Add("n", -7).value(), -7);
  EXPECT_EQ(store->Add("n", INT64_MIN).status().code(), absl::StatusCode::kOutOfRange);
  EXPECT_EQ(store->Find("n").value(), "-7");
  ASSERT_OK(store->Set("n", "40"));
  EXPECT_EQ(store->Add("n", 2).value(), 42);
  ASSERT_OK(store->Set("n", "forty"));
  EXPECT_EQ(store->Add("n", 2).status().code(), absl::StatusCode::kInvalidArgument);
}

TEST_F(FileStoreTest, ComparesAndSetsAsTorchDoes) {
  const auto store = Open(1);
  EXPECT_EQ(store->CompareSet("k", "guess", "a").value(), "guess");
  EXPECT_EQ(store->Find("k").value(), std::nullopt);
  EXPECT_EQ(store->CompareSet("k", "", "a").value(), "a");
  EXPECT_EQ(store->CompareSet("k", "", "b").value(), "a");
  EXPECT_EQ(store->CompareSet("k", "a", "b").value(), "b");
  EXPECT_EQ(store->Find("k").value(), "b");
}

TEST_F(FileStoreTest, RefusesWhatIsOverItsLimits) {
  const auto store = Open(1);
  const std::string key(FileStore::kMaxKeyBytes, 'k');
  ASSERT_OK(store->Set(key, "v"));
  const std::string value(FileStore::kMaxValueBytes, 'v');
  for (const absl::Status& status : {store->Set(key + "k", ""), store->Wait({key + "k"}, Soon()),
                                     store->Set("k", value + "v"), store->Append(key, value)}) {
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
    EXPECT_THAT(status.ToString(), HasSubstr("the limit is"));
  }
  EXPECT_EQ(store->Find(key).value(), "v");
}

TEST_F(FileStoreTest, ProcessesAndThreadsLoseNoUpdate) {
  constexpr int kRanks = 5;
  constexpr int kRounds = 100;
  RunProcesses(kRanks, [&](int rank) {
    const auto store = Open(kRanks);
    testing::RunThreads(2, [&](int /*thread*/) {
      for (int round = 0; round < kRounds; ++round) {
        const int64_t count = store->Add("count", 1).value();
        // Large enough that the log is rewritten many times under the readers.
        ASSERT_OK(store->Set("filler", std::string(4000, static_cast<char>(round))));
        const std::string filler = store->Get("filler", Soon()).value();
        ASSERT_EQ(filler, std::string(4000, filler[0]));
        ASSERT_GE(std::stoll(store->Get("count", Soon()).value()), count);
        ASSERT_OK(store->Append("marks", "x"));
      }
    });
    if (store->Add("finished", 1).value() == kRanks) {
      ASSERT_OK(store->Set("done", ""));
    }
    ASSERT_OK(store->Wait({"done"}, Soon()));
    EXPECT_EQ(store->Add("count", 0).value(), 2 * kRanks * kRounds) << rank;
    EXPECT_EQ(store->Find("marks").value(), std::string(size_t{2} * kRanks * kRounds, 'x'));
  });
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreTest, WaitersHoldUpNoOtherThread) {
  const auto store = Open(1);
  testing::RunThreads(4, [&](int thread) {
    for (int step = thread; step < 40; step += 4) {
      if (step > 0) {
        ASSERT_OK(store->Get(std::to_string(step - 1), Soon()));
      }
      ASSERT_OK(store->Set(std::to_string(step), ""));
    }
  });
}

TEST_F(FileStoreTest, TimeoutNamesThePathAndTheMissingKeys) {
  const auto store = Open(1);
  ASSERT_OK(store->Set("here", ""));
  const absl::Status status = store->Wait({"one", "here", "two"}, Deadline::After(30ms));
  EXPECT_EQ(status.code(), absl::StatusCode::kDeadlineExceeded);
  EXPECT_THAT(status.ToString(), HasSubstr(path_ + R"(: timed out waiting for "one", "two")"));
}

TEST_F(FileStoreTest, WaitCanBeInterrupted) {
  const auto store = Open(1);
  SetInterruptCheck([] { return true; });
  EXPECT_EQ(store->Wait({"never"}, Deadline::Never()).code(), absl::StatusCode::kCancelled);
  SetInterruptCheck(nullptr);
}

TEST_F(FileStoreTest, WatchWakesEverySleeperAtAWrite) {
  const auto store = Open(1);
  FileWatch watch(path_);
  const uint64_t ticket = watch.Ticket();
  const Deadline deadline = Soon();
  testing::RunThreads(4, [&](int thread) {
    if (thread > 0) return watch.Sleep(ticket, 60s);
    std::this_thread::sleep_for(20ms);
    ASSERT_OK(store->Set("k", "v"));
  });
  EXPECT_FALSE(deadline.Expired());
  EXPECT_NE(watch.Ticket(), ticket);
}

TEST_F(FileStoreTest, PollsWhenInotifyIsRefused) {
  RunProcesses(2, [&](int rank) {
    const auto store = Open(2);
    if (rank == 0) {
      ASSERT_OK(store->Wait({"ready"}, Soon()));
      std::this_thread::sleep_for(50ms);
      ASSERT_OK(store->Set("k", "v"));
      return;
    }
    // inotify_init then fails with EMFILE, as it does when the user has no instance left.
    rlimit usual = {};
    ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &usual), 0);
    const rlimit spent = {3, usual.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &spent), 0);
    ASSERT_OK(store->Set("ready", ""));
    const absl::StatusOr<std::string> value = store->Get("k", Soon());
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &usual), 0);
    EXPECT_EQ(value.value(), "v");
  });
}

TEST_F(FileStoreTest, FileStaysSmall) {
  const auto store = Open(2);
  const auto idle = Open(2);
  for (int i = 0; i < 3000; ++i) {
    ASSERT_OK(store->Set(std::to_string(i), std::string(1000, 'x')));
    ASSERT_OK(store->Delete(std::to_string(i - 1)));
    ASSERT_LT(fs::file_size(path_), 70'000);
  }
  EXPECT_THAT(idle->Keys().value(), ElementsAre("2999"));
}

TEST_F(FileStoreTest, StaysUntilTheWholeWorldHasBeen) {
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(fs::exists(path_), rank > 0);
    RunProcesses(1, [&](int) { EXPECT_EQ(Open(3)->Add("arrivals", 1).value(), rank + 1); });
    // A user of unknown world size neither counts nor disturbs.
    if (rank < 2) {
      EXPECT_EQ(Open(-1)->Add("arrivals", 0).value(), rank + 1);
    }
  }
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreTest, UnknownWorldKeepsItWhileOpen) {
  auto first = Open(0);
  auto second = Open(-1);
  ASSERT_OK(first->Set("k", "v"));
  first.reset();
  EXPECT_EQ(Open(0)->Find("k").value(), "v");
  second.reset();
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreTest, AnotherWorldSizeIsAnotherJob) {
  ASSERT_OK(Open(4)->Set("k", "v"));
  EXPECT_THAT(Open(1)->Keys().value(), IsEmpty());
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreTest, ExitWithoutDestroyingIsNotADeath) {
  for (int rank = 0; rank < 2; ++rank) {
    RunProcesses(1, [&](int) {
      static const auto* const store = new auto(Open(2));
      std::exit((*store)->Add("arrivals", 1).value() == rank + 1 ? 0 : 1);
    });
  }
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreTest, OpeningRacesWithRemoval) {
  RunProcesses(4, [&](int rank) {
    for (int round = 0; round < 300; ++round) {
      const auto store = Open(1);
      const std::string value = std::to_string(round);
      ASSERT_OK(store->Set(std::to_string(rank), value));
      // This would be missing if the first had joined a file just removed.
      ASSERT_EQ(Open(1)->Find(std::to_string(rank)).value(), value);
    }
  });
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreTest, ForkedChildrenUseItAndLeaveItToTheParent) {
  auto store = Open(1);
  RunProcesses(3, [&](int rank) {
    for (int i = 0; i < 100 * rank; ++i) ASSERT_OK(store->Add("count", 1));
    store.reset();
  });
  EXPECT_EQ(store->Add("count", 0).value(), 300);
  EXPECT_TRUE(fs::exists(path_));
  store.reset();
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreTest, ForksInTheMiddleOfAnotherThreadsWrite) {
  const auto store = Open(1);
  const std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      ASSERT_OK(store->Add("parent", 1));
      std::this_thread::sleep_for(1us);
    }
  });
  for (int i = 1; i <= 30; ++i) {
    RunProcesses(1, [&](int) { EXPECT_EQ(store->Add("child", 1).value(), i); });
  }
}

TEST_F(FileStoreTest, RelativePathSurvivesChdir) {
  RunProcesses(1, [&](int) {
    fs::current_path(fs::path(path_).parent_path());
    const auto store = FileStore::Open(fs::path(path_).filename(), 1).value();
    fs::current_path("/");
    RunProcesses(1, [&](int) { EXPECT_OK(store->Set("k", "v")); });
    EXPECT_EQ(store->Find("k").value(), "v");
  });
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreTest, FileIsPrivateEvenIfItExisted) {
  const fs::perms owner_only = fs::perms::owner_read | fs::perms::owner_write;
  auto store = Open(1);
  EXPECT_EQ(fs::status(path_).permissions(), owner_only);
  store.reset();
  std::ofstream(path_).close();
  fs::permissions(path_, fs::perms::all);
  store = Open(1);
  EXPECT_EQ(fs::status(path_).permissions(), owner_only);
}

}  // namespace
}  // namespace shoal
