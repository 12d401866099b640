#include "backend/cuda/routes.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/interrupt.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/wire.h"
#include "collectives/cuda_ipc/self_check.h"
#include "collectives/group/group_context.h"
#include "rendezvous/rendezvous.h"

namespace shoal {
namespace {

// Communication goes ahead of computation, since other ranks are waiting for it.
constexpr int kPriority = -1;

absl::Status ConnectNccl(GpuRoutes& routes, Rendezvous& rendezvous, GroupContext& host,
                         const cuda::Gpu& gpu) {
  const Deadline deadline = Deadline::After(rendezvous.timeout());
  const auto check = [&] {
    SHOAL_RETURN_IF_ERROR(host.failure());
    for (int rank = 0; rank < rendezvous.size(); ++rank) {
      SHOAL_RETURN_IF_ERROR(host.CheckPresence(rank));
    }
    if (deadline.Expired()) return absl::DeadlineExceededError("timed out while NCCL connected");
    return CheckInterrupt();
  };
  SHOAL_ASSIGN_OR_RETURN(routes.nccl, nccl::Connection::Create(rendezvous, gpu, check));
  return absl::OkStatus();
}

absl::Status ConnectIpc(GpuRoutes& routes, Rendezvous& rendezvous) {
  std::string refusal;
  SHOAL_ASSIGN_OR_RETURN(routes.ipc,
                         cuda_ipc::Launcher::Create(rendezvous, routes.stream, refusal));
  if (routes.ipc != nullptr) {
    const absl::Status check =
        cuda_ipc::SelfCheck(*routes.ipc, rendezvous.rank(), rendezvous.size(), routes.stream);
    SHOAL_ASSIGN_OR_RETURN(const std::vector<std::string> complaints,
                           rendezvous.AllGather(std::string(check.message())));
    for (int rank = 0; rank < rendezvous.size() && refusal.empty(); ++rank) {
      if (complaints[rank].empty()) continue;
      refusal = absl::StrCat(rendezvous.names()[rank], ": ", complaints[rank]);
    }
  }
  if (refusal.empty()) return absl::OkStatus();
  routes.ipc.reset();
  if (rendezvous.rank() == 0) SayOnce("a group does without SHOAL_CUDA_IPC, because of " + refusal);
  return absl::OkStatus();
}

absl::Status ConnectAll(GpuRoutes& routes, Store& store, GroupContext& host, int index,
                        GpuRoutes::Wanted wanted) {
  SHOAL_ASSIGN_OR_RETURN(const std::unique_ptr<Rendezvous> rendezvous,
                         Rendezvous::Join(store, host.rank(), host.names(), "", host.timeout()));
  const cuda::Gpu* gpu = nullptr;
  const auto identify = [&]() -> absl::StatusOr<std::string> {
    SHOAL_ASSIGN_OR_RETURN(gpu, cuda::Gpu::Get(index));
    SHOAL_ASSIGN_OR_RETURN(routes.stream, Stream::Cuda(index, kPriority));
    return Encode(gpu->uuid());
  };
  SHOAL_ASSIGN_OR_RETURN(const std::vector<std::string> uuids, rendezvous->AllGather(identify()));
  // NCCL refuses two ranks on one GPU.
  if (wanted.nccl && std::set(uuids.begin(), uuids.end()).size() == uuids.size()) {
    SHOAL_RETURN_IF_ERROR(ConnectNccl(routes, *rendezvous, host, *gpu));
  }
  return wanted.ipc ? ConnectIpc(routes, *rendezvous) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<GpuRoutes> GpuRoutes::Connect(Store& store, ProcessGroup& host, int gpu,
                                             GpuRoutes::Wanted wanted) {
  GpuRoutes routes;
  GroupContext& engine = host.context();
  absl::Status status = ConnectAll(routes, store, engine, gpu, wanted);
  if (status.ok()) status = host.Run(Barrier());  // Which a Rendezvous must end with.
  if (status.ok()) return routes;
  engine.Abort(status).IgnoreError();
  if (routes.nccl != nullptr) routes.nccl->Abort();
  return Annotate("connecting the GPUs", status);
}

}  // namespace shoal
