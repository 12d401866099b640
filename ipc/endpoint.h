// This process's door for its peers on the same machine: an abstract Unix socket, and one service
// thread that hands out descriptors. Abstract sockets have no permissions, so a caller must be the
// same user and must show the offer's secret. A forked child gets an endpoint of its own.

#ifndef SHOAL_IPC_ENDPOINT_H_
#define SHOAL_IPC_ENDPOINT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "base/fork.h"
#include "base/token.h"
#include "base/unique_fd.h"

namespace shoal::ipc {

// Names a process's endpoint. Not a secret: every user can list abstract sockets.
using Address = Token;

// What a peer needs to fetch an offered descriptor.
struct FdHandle {
  Address address;
  Token secret;
};

// This process's address. The first call opens the socket and starts the service thread.
absl::StatusOr<Address> OwnAddress();

// OK if the process at `address` lives, shares this one's network namespace, and belongs to the
// same user. NotFound if nothing listens there, PermissionDenied for another user.
absl::Status Probe(const Address& address);

// Makes a descriptor available, until destroyed, to holders of the handle.
class FdExport {
 public:
  // `fd` is borrowed, and must stay open for as long as the offer stands.
  static absl::StatusOr<std::unique_ptr<FdExport>> Create(int fd);

  FdExport(const FdExport&) = delete;
  FdExport& operator=(const FdExport&) = delete;
  ~FdExport();

  const FdHandle& handle() const { return handle_; }

 private:
  explicit FdExport(const FdHandle& handle) : handle_(handle) {}

  FdHandle handle_;
  ProcessStamp stamp_;
};

// A duplicate of the offered descriptor. NotFound if its process is gone, PermissionDenied if the
// offer is withdrawn or was never made, ResourceExhausted if either side is at a limit of the
// system's. Thread-safe, like everything in this file.
absl::StatusOr<UniqueFd> Fetch(const FdHandle& handle, Deadline deadline);

}  // namespace shoal::ipc

#endif  // SHOAL_IPC_ENDPOINT_H_
