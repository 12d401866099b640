#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>

#include "base/wire.h"
#include "ipc/endpoint.h"
#include "ipc/shared_memory.h"
#include "ipc/socket.h"
#include "tests/cc/ranks.h"

namespace shoal::ipc {
namespace {

using namespace std::chrono_literals;
using absl::StatusCode;
using testing::RunProcesses;

constexpr uid_t kNobody = 65534;

Deadline Soon() { return Deadline::After(60s); }

// A child that runs `body`, and then waits until it is killed or this is destroyed. So do any
// children that the body forks.
class Peer {
 public:
  explicit Peer(const std::function<std::string()>& body) {
    int ends[2];
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    socket_ = UniqueFd(ends[0]);
    const UniqueFd childs(ends[1]);
    pid_ = fork();
    if (pid_ == 0) {
      socket_ = {};
      Send(childs.get(), body()).IgnoreError();
      Receive(childs.get(), Deadline::Never()).IgnoreError();
      _exit(0);
    }
    reply_ = Receive(socket_.get(), Soon()).value().bytes;
  }

  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  // Returns once the signal has killed or stopped it. A dead one stays a zombie.
  void Signal(int signal) const {
    kill(pid_, signal);
    siginfo_t info;
    EXPECT_EQ(waitid(P_PID, pid_, &info, WEXITED | WSTOPPED | WNOWAIT), 0);
  }

  FdHandle handle() const {
    FdHandle handle;
    EXPECT_TRUE(Decode(reply_, handle));
    return handle;
  }

 private:
  UniqueFd socket_;
  pid_t pid_;
  std::string reply_;
};

std::string OfferForever(int fd) {
  return Encode(FdExport::Create(fd).value().release()->handle());
}

// Returns in both processes, once the child's fork handlers have run.
void ForkAChild() {
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const bool is_child = fork() == 0;
  close(ends[1]);
  char byte = 0;
  if (!is_child) {
    EXPECT_EQ(read(ends[0], &byte, 1), 0);
  }
}

class IpcTest : public ::testing::Test {
 protected:
  const std::shared_ptr<SharedMemory> memory_ = SharedMemory::Create("test", 8192).value();
};

TEST_F(IpcTest, PeerAttachesToTheSameMemory) {
  const Peer owner([&] { return OfferForever(memory_->fd()); });
  EXPECT_OK(Probe(owner.handle().address));
  RunProcesses(3, [&](int rank) {
    const auto attached = SharedMemory::Attach(memory_->id(), owner.handle(), Soon()).value();
    ASSERT_EQ(attached->size(), 8192);
    ASSERT_NE(attached->data(), memory_->data());
    attached->data()[8000 + rank] = std::byte(rank + 1);
  });
  for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(memory_->data()[8000 + rank], std::byte(rank + 1));
}

TEST_F(IpcTest, ThreadsShareOneMapping) {
  const Peer owner([&] { return OfferForever(memory_->fd()); });
  const Token id = Token::Random();
  std::shared_ptr<SharedMemory> attached[4];
  testing::RunThreads(4, [&](int thread) {
    attached[thread] = SharedMemory::Attach(id, owner.handle(), Soon()).value();
  });
  for (const auto& memory : attached) EXPECT_EQ(memory, attached[0]);
}

TEST_F(IpcTest, MemoryCantShrinkAndAnUnsealedFileIsRefused) {
  EXPECT_NE(ftruncate(memory_->fd(), 1), 0);
  const Peer owner([] { return OfferForever(memfd_create("unsealed", 0)); });
  EXPECT_EQ(SharedMemory::Attach(Token::Random(), owner.handle(), Soon()).status().code(),
            StatusCode::kFailedPrecondition);
}

TEST_F(IpcTest, WrongSecretGetsNothing) {
  const Peer owner([&] { return OfferForever(memory_->fd()); });
  FdHandle guess = owner.handle();
  guess.secret.low ^= 1;
  EXPECT_EQ(Fetch(guess, Soon()).status().code(), StatusCode::kPermissionDenied);
  EXPECT_OK(Fetch(owner.handle(), Soon()));
}

TEST_F(IpcTest, WithdrawnOfferGetsNothing) {
  const Peer owner([&] { return Encode(FdExport::Create(memory_->fd()).value()->handle()); });
  EXPECT_EQ(Fetch(owner.handle(), Soon()).status().code(), StatusCode::kPermissionDenied);
}

TEST_F(IpcTest, SilentAndGarbledCallersHoldUpNobody) {
  const Peer owner([&] { return OfferForever(memory_->fd()); });
  const UninheritedFd silent = Connect(owner.handle().address).value();
  const UninheritedFd garbled = Connect(owner.handle().address).value();
  ASSERT_OK(Send(garbled.get(), "not a token"));
  EXPECT_EQ(Receive(garbled.get(), Soon()).status().code(), StatusCode::kNotFound);
  EXPECT_OK(Fetch(owner.handle(), Soon()));
}

TEST_F(IpcTest, CallerRefusesAnotherUsersEndpoint) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can be two users";
  const Peer owner([&] { return OfferForever(memory_->fd()); });
  RunProcesses(1, [&](int) {
    ASSERT_EQ(setuid(kNobody), 0);
    EXPECT_EQ(Probe(owner.handle().address).code(), StatusCode::kPermissionDenied);
    EXPECT_EQ(Fetch(owner.handle(), Soon()).status().code(), StatusCode::kPermissionDenied);
  });
}

TEST_F(IpcTest, ListenerRefusesAnotherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can be two users";
  const Token name = Token::Random();
  const UninheritedFd listener = Listen(name).value();
  RunProcesses(1, [&](int) {
    ASSERT_EQ(setuid(kNobody), 0);
    Connect(name).IgnoreError();  // It hangs up, but the connection stays in the backlog.
  });
  EXPECT_EQ(Accept(listener.get()).status().code(), StatusCode::kPermissionDenied);
}

TEST_F(IpcTest, StoppedOwnerTimesOut) {
  const Peer owner([&] { return OfferForever(memory_->fd()); });
  owner.Signal(SIGSTOP);
  EXPECT_EQ(Fetch(owner.handle(), Deadline::After(30ms)).status().code(),
            StatusCode::kDeadlineExceeded);
}

TEST_F(IpcTest, DeathShowsThroughAZombieAndALivingChild) {
  const Peer owner([&] {
    memory_->TakeLivenessLock(3).IgnoreError();
    std::string handle = OfferForever(memory_->fd());
    ForkAChild();
    return handle;
  });
  EXPECT_TRUE(memory_->HeldByAnotherProcess(3));
  EXPECT_FALSE(memory_->HeldByAnotherProcess(2));
  EXPECT_FALSE(memory_->TakeLivenessLock(3).ok());
  owner.Signal(SIGKILL);
  EXPECT_FALSE(memory_->HeldByAnotherProcess(3));
  EXPECT_EQ(Probe(owner.handle().address).code(), StatusCode::kNotFound);
  EXPECT_EQ(Fetch(owner.handle(), Soon()).status().code(), StatusCode::kNotFound);
}

TEST_F(IpcTest, StoppedProcessKeepsItsLivenessLock) {
  const Peer peer([&] { return memory_->TakeLivenessLock(0).ToString(); });
  peer.Signal(SIGSTOP);
  EXPECT_TRUE(memory_->HeldByAnotherProcess(0));
}

TEST_F(IpcTest, LivenessLockSurvivesASecondAttachAndAChildsExit) {
  ASSERT_OK(memory_->TakeLivenessLock(0));
  EXPECT_EQ(SharedMemory::Attach(memory_->id(), {}, Soon()).value(), memory_);
  for (int child = 0; child < 2; ++child) {
    RunProcesses(1, [&](int) { EXPECT_TRUE(memory_->HeldByAnotherProcess(0)); });
  }
}

}  // namespace
}  // namespace shoal::ipc
