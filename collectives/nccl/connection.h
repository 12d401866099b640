#ifndef SHOAL_COLLECTIVES_NCCL_CONNECTION_H_
#define SHOAL_COLLECTIVES_NCCL_CONNECTION_H_

#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "collectives/nccl/library.h"
#include "cuda/gpu.h"

namespace shoal::nccl {

// Owns an NCCL communicator. It is a non-blocking one, since NCCL allows no abort while a thread is
// inside a call, and a blocking call that waits for a dead peer would never end. Thread-safe.
class Connection {
 public:
  // Called again and again while NCCL is busy. An error ends the wait, and aborts the connection.
  using Check = absl::FunctionRef<absl::Status()>;

  // All ranks must call it. `share` gives each the id that rank 0 passes.
  static absl::StatusOr<std::unique_ptr<Connection>> Create(
      int rank, int size, const cuda::Gpu& gpu, absl::FunctionRef<absl::Status(UniqueId&)> share,
      Check check);

  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // Gives what has been sent a moment to arrive. Queued work must have ended, or been aborted.
  ~Connection();

  // Runs `calls`, which returns an error code, as one group. Returns once that is on its stream.
  absl::Status Queue(absl::FunctionRef<int(const Functions&, ncclComm*)> calls, Check check);

  // An error that NCCL has met in the background, or OK.
  absl::Status failure();

  // Ends the queued work, whose outputs are then undefined.
  void Abort(absl::string_view reason = "NCCL was aborted");

 private:
  Connection(const Functions& nccl, const cuda::Gpu& gpu) : nccl_(nccl), gpu_(gpu) {}

  // Runs `call` unless the connection is aborted. Work in progress is DeadlineExceeded.
  absl::Status Call(absl::FunctionRef<int()> call);
  absl::Status Poll();
  absl::Status Finish(absl::Status begun, Check check);

  const Functions nccl_;
  const cuda::Gpu& gpu_;
  std::mutex mutex_;
  ncclComm* comm_ = nullptr;
  absl::Status aborted_;
};

}  // namespace shoal::nccl

#endif  // SHOAL_COLLECTIVES_NCCL_CONNECTION_H_
