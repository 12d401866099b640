// Message sockets in Linux's abstract namespace, between processes of one user. None blocks.

#ifndef SHOAL_IPC_SOCKET_H_
#define SHOAL_IPC_SOCKET_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/deadline.h"
#include "base/fork.h"
#include "base/token.h"
#include "base/unique_fd.h"

namespace shoal::ipc {

struct Message {
  std::string bytes;
  UniqueFd fd;  // Valid if one came with the bytes.
};

absl::StatusOr<UninheritedFd> Listen(const Token& name);

// NotFound if nothing listens, PermissionDenied if another user does, Unavailable if the
// listener's backlog is full.
absl::StatusOr<UninheritedFd> Connect(const Token& name);

// PermissionDenied for another user's connection, which is closed.
absl::StatusOr<UninheritedFd> Accept(int listener);

// Sends `bytes`, which must not be empty, and `fd` unless it is negative. ResourceExhausted if this
// user has more descriptors in unread messages than this process may have open.
absl::Status Send(int socket, absl::string_view bytes, int fd = -1);

// The next message. NotFound once the peer has closed the socket.
absl::StatusOr<Message> Receive(int socket, Deadline deadline);

}  // namespace shoal::ipc

#endif  // SHOAL_IPC_SOCKET_H_
