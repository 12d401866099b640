#include "collectives/hierarchical/connect.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <mutex>
#include <set>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "collectives/hierarchical/parcel.h"

namespace shoal::hierarchical {
namespace {

// Gloo's thread spins while another thread is posting on the same connection. If it has taken that
// thread's core to do so, it spins for a whole time slice. So it is started under SCHED_BATCH,
// which has the same share of a core, but does not preempt on waking.
class BatchScheduling {
 public:
  BatchScheduling() : changed_(sched_getscheduler(0) == SCHED_OTHER && Set(SCHED_BATCH)) {}
  BatchScheduling(const BatchScheduling&) = delete;
  BatchScheduling& operator=(const BatchScheduling&) = delete;
  ~BatchScheduling() {
    if (changed_) Set(SCHED_OTHER);
  }

 private:
  static bool Set(int policy) {
    const sched_param none = {};
    return sched_setscheduler(0, policy, &none) == 0;
  }

  const bool changed_;
};

struct Socket {
  int fd;
  ino_t inode;  // Tells it from a later file with the same descriptor.

  bool open() const {
    struct stat info = {};
    return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) && info.st_ino == inode;
  }
  auto operator<=>(const Socket&) const = default;
};

// This process's TCP connections that are set up as Gloo's are.
std::set<Socket> ListConnections() {
  std::set<Socket> sockets;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    int fd = -1;
    int no_delay = 0;
    socklen_t size = sizeof no_delay;
    struct stat info = {};
    if (absl::SimpleAtoi(entry->path().filename().string(), &fd) &&
        getsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &no_delay, &size) == 0 && no_delay != 0 &&
        (fcntl(fd, F_GETFL) & O_NONBLOCK) != 0 && fstat(fd, &info) == 0) {
      sockets.insert({fd, info.st_ino});
    }
  }
  return sockets;
}

// Held across fork().
constinit std::mutex uninherited_mutex;
constinit std::vector<Socket>* uninherited = nullptr;

// A forked child, such as a DataLoader's worker, would hold the connections open, and hide this
// process's death. Gloo does not say which they are, so they are those that are new since `before`.
void CloseInForkedChildren(const std::set<Socket>& before) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    uninherited = new std::vector<Socket>;
    pthread_atfork([] { uninherited_mutex.lock(); }, [] { uninherited_mutex.unlock(); },
                   [] {
                     for (const Socket& socket : *uninherited) {
                       if (socket.open()) close(socket.fd);
                     }
                     uninherited->clear();
                     uninherited_mutex.unlock();
                   });
  });
  const std::set<Socket> now = ListConnections();
  const std::lock_guard lock(uninherited_mutex);
  std::erase_if(*uninherited, [](const Socket& socket) { return !socket.open(); });
  std::ranges::set_difference(now, before, std::back_inserter(*uninherited));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Network>> ConnectNetwork(
    NetworkFactory connect, const std::shared_ptr<AddressBook>& addresses, int rank, int size,
    const std::string& name, Duration timeout) {
  if (size == 1) return nullptr;
  const std::set<Socket> before = ListConnections();
  const PipeSignalGuard guard;
  const BatchScheduling inherited_by_gloo;
  absl::StatusOr<std::unique_ptr<Network>> network = connect(addresses, rank, size, timeout);
  if (network.ok()) {
    CloseInForkedChildren(before);
    return network;
  }
  absl::Status status = addresses->failure();
  if (absl::IsAborted(status)) return status;  // A peer's.
  if (status.ok()) {
    status = absl::UnavailableError(
        absl::StrCat(network.status().message(),
                     "\nSet GLOO_SOCKET_IFNAME to an interface that the other machines can reach"));
  }
  status = Annotate(name + " can't connect through Gloo", status);
  addresses->GiveUp(status);
  return status;
}

}  // namespace shoal::hierarchical
