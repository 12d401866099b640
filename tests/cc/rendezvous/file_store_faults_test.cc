// FileStore among killed and stopped users, and among files that are not what they should be.

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "base/interrupt.h"
#include "gmock/gmock.h"
#include "rendezvous/file_store.h"
#include "rendezvous/store_format.h"
#include "tests/cc/ranks.h"

namespace {

// When set, this process raises the signal as soon as it has written that many more bytes.
struct Fuse {
  size_t bytes;
  int signal;
};
std::optional<Fuse> fuse;

}  // namespace

// Stands in for the C library's.
extern "C" ssize_t pwrite(int fd, const void* buf, size_t n, off_t offset) {
  if (!fuse) return syscall(SYS_pwrite64, fd, buf, n, offset);
  const ssize_t written = syscall(SYS_pwrite64, fd, buf, std::min(n, fuse->bytes), offset);
  fuse->bytes -= written;
  if (fuse->bytes == 0) raise(std::exchange(fuse, std::nullopt)->signal);
  return written;
}

namespace shoal {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::RunProcesses;

using Contents = std::map<std::string, std::string>;

constexpr const char* kGoldenPath = "tests/cc/data/file_store_v1.bin";

std::string ReadFile(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path).rdbuf();
  return bytes.str();
}

Contents ContentsOf(FileStore& store) {
  Contents contents;
  const std::vector<std::string> keys = store.Keys().value();
  for (const std::string& key : keys) contents[key] = store.Find(key).value().value();
  return contents;
}

// Runs `body` in a child until that exits, dies or stops.
struct Child {
  Child(Fuse lit, const std::function<void()>& body) : pid(fork()) {
    if (pid == 0) {
      fuse = lit;
      body();
      _exit(::testing::Test::HasFailure() ? 1 : 0);
    }
    Wait();
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (WIFSTOPPED(status)) Signal(SIGKILL);
  }

  void Wait() { EXPECT_EQ(waitpid(pid, &status, WUNTRACED), pid); }
  void Signal(int signal) {
    kill(pid, signal);
    Wait();
  }

  const pid_t pid;
  int status = 0;
};

class FileStoreFaultsTest : public ::testing::Test {
 protected:
  std::unique_ptr<FileStore> Open(int world_size, Duration lock_timeout = 60s) {
    return FileStore::Open(path_, world_size, lock_timeout).value();
  }

  void WriteFile(const std::string& bytes) {
    fs::remove(path_);
    std::ofstream(path_) << bytes;
  }

  const std::string path_ = testing::FreshPath();
};

TEST_F(FileStoreFaultsTest, KilledJobsFileStartsAfresh) {
  for (const int world_size : {-1, 2, 3}) {
    RunProcesses(2,
                 [&](int rank) {
                   const auto store = Open(world_size);
                   ASSERT_OK(store->Add("count", 1));
                   ASSERT_OK(store->Set(std::to_string(rank), ""));
                   ASSERT_OK(store->Wait({"0", "1"}, Deadline::After(60s)));
                   raise(SIGKILL);
                 },
                 {0, 1});
    ASSERT_TRUE(fs::exists(path_));
    for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(Open(3)->Add("count", 1).value(), rank + 1);
    EXPECT_FALSE(fs::exists(path_));
  }
}

TEST_F(FileStoreFaultsTest, OneDeathInALiveJobLosesNothing) {
  auto survivor = Open(3);
  RunProcesses(1,
               [&](int) {
                 const auto store = Open(3);
                 ASSERT_OK(store->Set("k", "v"));
                 raise(SIGKILL);
               },
               {0});
  EXPECT_EQ(Open(0)->Find("k").value(), "v");
  survivor.reset();
  EXPECT_EQ(Open(3)->Find("k").value(), "v");
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreFaultsTest, IdleChildDoesNotKeepItsParentsPlace) {
  auto store = Open(1);
  const Child child({}, [] { raise(SIGSTOP); });
  store.reset();
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreFaultsTest, ChildThatOutlivesAnEarlyUserLosesNothing) {
  auto store = Open(2);
  Child child({1000, SIGKILL}, [&] {
    ASSERT_OK(store->Set("k", "v"));
    raise(SIGSTOP);
  });
  store.reset();
  child.Signal(SIGKILL);
  EXPECT_EQ(Open(2)->Find("k").value(), "v");
}

TEST_F(FileStoreFaultsTest, ChildNeverJoinsALaterJob) {
  auto store = Open(1);
  Child child({1000, SIGKILL}, [&] {
    raise(SIGSTOP);
    EXPECT_THAT(store->Set("k", "v").ToString(), HasSubstr("another job"));
  });
  store.reset();
  store = Open(1);
  child.Signal(SIGCONT);
  EXPECT_EQ(child.status, 0);
  EXPECT_THAT(store->Keys().value(), IsEmpty());
}

TEST_F(FileStoreFaultsTest, CreatorKilledAtAnyByte) {
  size_t bytes = 0;
  for (bool killed = true; killed; ++bytes) {
    killed =
        Child({bytes, SIGKILL}, [&] { EXPECT_OK(Open(2)->Add("count", 1)); }).status == SIGKILL;
    // Only a creator that got as far as closing is one of this job.
    const int64_t count = Open(2)->Add("count", 1).value();
    ASSERT_TRUE(count == 2 || (killed && count == 1)) << bytes;
    if (count == 1) {
      ASSERT_EQ(Open(2)->Add("count", 1).value(), 2) << bytes;
    }
    ASSERT_FALSE(fs::exists(path_)) << bytes;
  }
  EXPECT_GT(bytes, store_format::kHeaderBytes);
}

TEST_F(FileStoreFaultsTest, WriterKilledAtAnyByteOfAChangeOrACompaction) {
  const Contents before = {{"a", "1"}, {"big", std::string(70'000, 'x')}, {"z", "2"}};
  const Contents after = {{"a", "1"}, {"big", "small"}, {"z", "2"}};
  bool changed = false;
  bool killed = true;
  for (size_t bytes = 0; killed; ++bytes) {
    const auto store = Open(1);
    for (const auto& [key, value] : before) ASSERT_OK(store->Set(key, value));
    killed = Child({bytes, SIGKILL}, [&] { EXPECT_OK(store->Set("big", "small")); }).status != 0;
    Contents contents = ContentsOf(*store);
    ASSERT_TRUE(contents == after || (contents == before && !changed)) << bytes;
    changed = contents == after;
    ASSERT_OK(store->Set("next", "3"));
    contents["next"] = "3";
    ASSERT_TRUE(ContentsOf(*Open(1)) == contents) << bytes;
    if (changed) {
      ASSERT_LT(fs::file_size(path_), killed ? 80'000 : 1000) << bytes;
    }
  }
  EXPECT_TRUE(changed);
}

TEST_F(FileStoreFaultsTest, StoppedWriterHoldsUpOnlyWritersAndOnlyForAWhile) {
  auto store = Open(1, 50ms);
  const auto patient = Open(1);
  ASSERT_OK(store->Set("k", "old"));
  Child writer({10, SIGSTOP}, [&] { EXPECT_OK(patient->Set("k", "new")); });
  ASSERT_TRUE(WIFSTOPPED(writer.status));

  EXPECT_EQ(store->Get("k", Deadline::Never()).value(), "old");
  for (const absl::Status& status :
       {store->Set("a", ""), FileStore::Open(path_, 1, 50ms).status()}) {
    EXPECT_EQ(status.code(), absl::StatusCode::kDeadlineExceeded);
    EXPECT_THAT(status.ToString(), AllOf(HasSubstr(path_), HasSubstr("stopped")));
  }
  SetInterruptCheck([] { return true; });
  EXPECT_EQ(patient->Set("a", "").code(), absl::StatusCode::kCancelled);
  SetInterruptCheck(nullptr);
  store.reset();

  writer.Signal(SIGCONT);
  EXPECT_EQ(writer.status, 0);
  EXPECT_EQ(ContentsOf(*patient), (Contents{{"k", "new"}}));
}

TEST_F(FileStoreFaultsTest, FailedWriteChangesNothing) {
  RunProcesses(1, [&](int) {
    const auto store = Open(1);
    ASSERT_OK(store->Set("k", "old"));
    signal(SIGXFSZ, SIG_IGN);
    const rlimit limit = {1 << 20, 1 << 20};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_THAT(store->Set("k", std::string(2 << 20, 'x')).ToString(), HasSubstr("ulimit -f"));
    ASSERT_OK(store->Append("k", "er"));
    EXPECT_EQ(Open(1)->Find("k").value(), "older");
  });
}

TEST_F(FileStoreFaultsTest, OpensAVersion1File) {
  WriteFile(ReadFile(kGoldenPath));
  EXPECT_EQ(
      ContentsOf(*Open(2)),
      (Contents{{"count", "42"}, {"greeting", "hello, world"}, {std::string("\0\xff", 2), ""}}));
  EXPECT_FALSE(fs::exists(path_));
}

TEST_F(FileStoreFaultsTest, FileCutAtAnyByteKeepsItsWholeRecords) {
  std::vector<size_t> ends;
  {
    const auto store = Open(2);
    for (int i = 0; i < 4; ++i) {
      ASSERT_OK(store->Add("count", 1));
      ends.push_back(fs::file_size(path_));
    }
  }
  const std::string whole = ReadFile(path_);
  for (size_t size = 0; size <= whole.size(); ++size) {
    WriteFile(whole.substr(0, size));
    const auto records = std::upper_bound(ends.begin(), ends.end(), size) - ends.begin();
    const auto store = Open(2);
    ASSERT_EQ(store->Add("count", 1).value(), records + 1) << size;
    ASSERT_EQ(Open(2)->Add("count", 1).value(), records + 2) << size;
  }
}

TEST_F(FileStoreFaultsTest, DamageAtAnyByteNeverGivesAWrongValue) {
  ASSERT_OK(Open(2)->Set("key", "value"));
  const std::string whole = ReadFile(path_);
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] ^= 0x10;
    WriteFile(damaged);
    const auto store = FileStore::Open(path_, 2);
    ASSERT_EQ(store.ok(), at >= 12) << at;
    if (!store.ok()) continue;
    const Contents contents = ContentsOf(**store);
    ASSERT_TRUE(contents.empty() || contents == (Contents{{"key", "value"}})) << at;
  }
}

TEST_F(FileStoreFaultsTest, DamageUnderALiveJobIsReported) {
  const auto writer = Open(2);
  const auto reader = Open(2);
  ASSERT_OK(writer->Set("key", "value"));
  std::fstream(path_).seekp(-1, std::ios::end).put('!');
  EXPECT_EQ(reader->Get("key", Deadline::Never()).status().code(), absl::StatusCode::kDataLoss);
  EXPECT_EQ(FileStore::Open(path_, 2).status().code(), absl::StatusCode::kDataLoss);
}

TEST_F(FileStoreFaultsTest, LeavesOtherFormatsUntouched) {
  std::string newer = ReadFile(kGoldenPath);
  newer.at(8) = 2;
  for (const std::string& bytes : {std::string("S"), std::string(500, '\0'), newer}) {
    WriteFile(bytes);
    fs::permissions(path_, fs::perms::all);
    EXPECT_THAT(
        FileStore::Open(path_, 1).status().ToString(),
        AllOf(HasSubstr(path_), HasSubstr(bytes == newer ? "version 2" : "another format")));
    EXPECT_EQ(ReadFile(path_), bytes);
    EXPECT_EQ(fs::status(path_).permissions(), fs::perms::all);
  }
}

TEST_F(FileStoreFaultsTest, RefusesPathsThatCantBeAFile) {
  fs::create_directory(path_);
  ASSERT_EQ(mkfifo((path_ + "/fifo").c_str(), 0600), 0);
  for (const std::string& path : {path_, path_ + "/fifo", path_ + "/missing/store"}) {
    EXPECT_THAT(FileStore::Open(path, 1).status().ToString(), HasSubstr(path));
  }
  EXPECT_FALSE(FileStore::Open("", 1).ok());
  EXPECT_FALSE(FileStore::Open(path_ + std::string("/a\0b", 4), 1).ok());
  const std::vector<fs::path> entries{fs::directory_iterator(path_), {}};
  EXPECT_THAT(entries, ElementsAre(path_ + "/fifo"));
}

TEST_F(FileStoreFaultsTest, RefusesAnUnwritableFolder) {
  fs::create_directory(path_);
  ASSERT_EQ(chmod(path_.c_str(), 0555), 0);
  RunProcesses(1, [&](int) {
    constexpr uid_t kNobody = 65534;
    ASSERT_TRUE(geteuid() != 0 || seteuid(kNobody) == 0);
    const absl::Status status = FileStore::Open(path_ + "/store", 1).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kPermissionDenied);
    EXPECT_THAT(status.ToString(), HasSubstr(path_));
  });
}

TEST_F(FileStoreFaultsTest, SurvivesTheRemovalOfItsFolder) {
  fs::create_directory(path_);
  auto store = FileStore::Open(path_ + "/store", 1).value();
  fs::remove_all(path_);
  EXPECT_EQ(store->Add("count", 1).value(), 1);
  EXPECT_THAT(store->Wait({"k"}, Deadline::After(20ms)).ToString(), HasSubstr("removed"));

  fs::create_directory(path_);
  const auto successor = FileStore::Open(path_ + "/store", 1).value();
  store.reset();
  EXPECT_TRUE(fs::exists(path_ + "/store"));
}

TEST_F(FileStoreFaultsTest, RemovesTheFileBehindASymbolicLink) {
  fs::create_symlink(path_ + ".target", path_);
  ASSERT_OK(Open(1)->Set("k", "v"));
  EXPECT_TRUE(fs::is_symlink(path_));
  EXPECT_FALSE(fs::exists(path_ + ".target"));
}

}  // namespace
}  // namespace shoal
