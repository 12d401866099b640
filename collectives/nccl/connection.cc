#include "collectives/nccl/connection.h"

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shoal::nccl {
namespace {

// NCCL launches each call from a thread that it starts for it, which takes tens of microseconds.
// A sleep would add its timer slack to every call, so only a longer wait sleeps.
constexpr Duration kYielding = std::chrono::milliseconds(1);
constexpr Duration kPollInterval = std::chrono::microseconds(50);
constexpr Duration kClosingGrace = std::chrono::seconds(2);

}  // namespace

absl::StatusOr<std::unique_ptr<Connection>> Connection::Create(
    int rank, int size, const cuda::Gpu& gpu, absl::FunctionRef<absl::Status(UniqueId&)> share,
    Check check) {
  SHOAL_ASSIGN_OR_RETURN(const Functions nccl, Load());
  std::unique_ptr<Connection> self(new Connection(nccl, gpu));
  UniqueId id = {};
  if (rank == 0) SHOAL_RETURN_IF_ERROR(self->Call([&] { return nccl.ncclGetUniqueId(&id); }));
  SHOAL_RETURN_IF_ERROR(share(id));
  Config config;
  const auto begin = [&] {
    return nccl.ncclCommInitRankConfig(&self->comm_, size, id, rank, &config);
  };
  SHOAL_RETURN_IF_ERROR(self->Finish(self->Call(begin), check));
  return self;
}

Connection::~Connection() {
  if (comm_ == nullptr) return;
  const Deadline deadline = Deadline::After(kClosingGrace);
  const auto check = [&] { return deadline.Expired() ? absl::AbortedError("") : absl::OkStatus(); };
  if (Finish(Call([&] { return nccl_.ncclCommFinalize(comm_); }), check).ok()) {
    Call([&] { return nccl_.ncclCommDestroy(comm_); }).IgnoreError();
  }
}

absl::Status Connection::Queue(absl::FunctionRef<int(const Functions&, ncclComm*)> calls,
                               Check check) {
  const auto group = [&] {
    if (const int code = nccl_.ncclGroupStart(); code != 0) return code;
    const int code = calls(nccl_, comm_);
    const int ended = nccl_.ncclGroupEnd();  // Also after an error, to close the group.
    return code != 0 && code != kInProgress ? code : ended;
  };
  return Finish(Call(group), check);
}

absl::Status Connection::failure() {
  absl::Status status = Poll();
  return absl::IsDeadlineExceeded(status) ? absl::OkStatus() : status;
}

void Connection::Abort(absl::string_view reason) {
  const std::lock_guard lock(mutex_);
  aborted_.Update(absl::AbortedError(reason));
  if (comm_ == nullptr) return;
  const auto abort = [&] {
    nccl_.ncclCommAbort(std::exchange(comm_, nullptr));
    return absl::OkStatus();
  };
  gpu_.Within(abort).IgnoreError();
}

absl::Status Connection::Call(absl::FunctionRef<int()> call) {
  const std::lock_guard lock(mutex_);
  SHOAL_RETURN_IF_ERROR(aborted_);
  return gpu_.Within([&] {
    const int code = call();
    if (code == 0) return absl::OkStatus();
    if (code == kInProgress) return absl::DeadlineExceededError("");
    return absl::InternalError(absl::StrCat("NCCL failed: ", nccl_.ncclGetErrorString(code), ". ",
                                            nccl_.ncclGetLastError(nullptr)));
  });
}

absl::Status Connection::Poll() {
  return Call([&] {
    int state = 0;
    const int code = nccl_.ncclCommGetAsyncError(comm_, &state);
    return code != 0 ? code : state;
  });
}

absl::Status Connection::Finish(absl::Status begun, Check check) {
  // A call may succeed at once and still leave the communicator busy.
  absl::Status status = begun.ok() ? Poll() : std::move(begun);
  const Deadline yielding = Deadline::After(kYielding);
  while (absl::IsDeadlineExceeded(status)) {
    if (status = check(); !status.ok()) break;
    yielding.Expired() ? std::this_thread::sleep_for(kPollInterval) : std::this_thread::yield();
    status = Poll();
  }
  if (!status.ok()) Abort(status.message());
  return status;
}

}  // namespace shoal::nccl
