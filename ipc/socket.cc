#include "ipc/socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

#include "base/interrupt.h"
#include "base/status.h"

namespace shoal::ipc {
namespace {

constexpr size_t kMaxMessageBytes = 4096;

// A socket, after bind() or connect() to `name`.
absl::StatusOr<UninheritedFd> OpenAt(const Token& name,
                                     int (*bind_or_connect)(int, const sockaddr*, socklen_t)) {
  UninheritedFd fd = UninheritedFd::Open(
      [] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (!fd.valid()) return ErrnoError("opening a Unix socket");
  const std::string path = std::string(1, '\0') + "shoal-" + name.ToHex();
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path);
  if (bind_or_connect(fd.get(), reinterpret_cast<sockaddr*>(&address),
                      offsetof(sockaddr_un, sun_path) + path.size()) == 0) {
    return fd;
  }
  if (errno == ECONNREFUSED) {
    return absl::NotFoundError("its process has exited, or is in another network namespace");
  }
  return ErrnoError("addressing a Unix socket");
}

absl::Status CheckSameUser(int socket) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return ErrnoError("identifying a peer");
  }
  if (peer.uid != geteuid()) return absl::PermissionDeniedError("it belongs to another user");
  return absl::OkStatus();
}

struct alignas(cmsghdr) OneDescriptor {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes = {};
};

}  // namespace

absl::StatusOr<UninheritedFd> Listen(const Token& name) {
  SHOAL_ASSIGN_OR_RETURN(UninheritedFd fd, OpenAt(name, bind));
  if (listen(fd.get(), SOMAXCONN) != 0) return ErrnoError("listening on a Unix socket");
  return fd;
}

absl::StatusOr<UninheritedFd> Connect(const Token& name) {
  SHOAL_ASSIGN_OR_RETURN(UninheritedFd fd, OpenAt(name, connect));
  SHOAL_RETURN_IF_ERROR(CheckSameUser(fd.get()));
  return fd;
}

absl::StatusOr<UninheritedFd> Accept(int listener) {
  UninheritedFd fd = UninheritedFd::Open(
      [&] { return accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); });
  if (!fd.valid()) return ErrnoError("accepting a peer");
  SHOAL_RETURN_IF_ERROR(CheckSameUser(fd.get()));
  return fd;
}

absl::Status Send(int socket, absl::string_view bytes, int fd) {
  iovec payload = {const_cast<char*>(bytes.data()), bytes.size()};
  msghdr header = {.msg_iov = &payload, .msg_iovlen = 1};
  OneDescriptor control;
  if (fd >= 0) {
    header.msg_control = &control;
    header.msg_controllen = sizeof control;
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof fd);
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  }
  if (sendmsg(socket, &header, MSG_NOSIGNAL) >= 0) return absl::OkStatus();
  if (errno == EPIPE || errno == ECONNRESET) return absl::NotFoundError("the peer has hung up");
  if (errno == ETOOMANYREFS) {
    return absl::ResourceExhaustedError(
        "too many descriptors are in flight between this user's processes (ETOOMANYREFS). Raise "
        "the descriptor limit with `ulimit -n`");
  }
  return ErrnoError("writing to a peer");
}

absl::StatusOr<Message> Receive(int socket, Deadline deadline) {
  std::array<char, kMaxMessageBytes> bytes;
  iovec payload = {bytes.data(), bytes.size()};
  OneDescriptor control;
  msghdr header = {.msg_iov = &payload,
                   .msg_iovlen = 1,
                   .msg_control = &control,
                   .msg_controllen = CMSG_LEN(sizeof(int))};
  ssize_t size = 0;
  while ((size = recvmsg(socket, &header, MSG_CMSG_CLOEXEC)) < 0 && errno != ECONNRESET) {
    if (errno != EAGAIN && errno != EINTR) return ErrnoError("reading from a peer");
    if (deadline.Expired()) return absl::DeadlineExceededError("the peer does not answer");
    SHOAL_RETURN_IF_ERROR(CheckInterrupt());
    pollfd readable = {.fd = socket, .events = POLLIN};
    poll(&readable, 1, static_cast<int>(kWatchInterval / std::chrono::milliseconds(1)));
  }
  if (size <= 0) return absl::NotFoundError("the peer has hung up");

  Message message = {.bytes = std::string(bytes.data(), size)};
  const cmsghdr* rights = CMSG_FIRSTHDR(&header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    message.fd = UniqueFd(fd);
  } else if ((header.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;  // The kernel drops a descriptor that it has no room for.
    return ErrnoError("receiving a descriptor");
  }
  return message;
}

}  // namespace shoal::ipc
