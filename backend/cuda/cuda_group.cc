#include "backend/cuda/cuda_group.h"

#include <utility>

#include "backend/cuda/cuda_engine.h"
#include "backend/engine.h"
#include "base/settings.h"
#include "base/status.h"

namespace shoal {

absl::StatusOr<std::unique_ptr<CudaGroup>> CudaGroup::Create(Store& store, int rank, int size,
                                                             int gpu, const GroupOptions& options) {
  // Joining reports a setting that is bad, or that differs between ranks.
  const bool ipc = Settings::OfThisProcess().value_or(Settings()).cuda_ipc;
  SHOAL_ASSIGN_OR_RETURN(std::unique_ptr<ProcessGroup> host,
                         ProcessGroup::Create(store, rank, size, options));
  auto engine = std::make_unique<CudaEngine>(*host, store, GpuLinks{.nccl = true, .ipc = ipc});
  SHOAL_RETURN_IF_ERROR(Annotate("connecting the GPUs", engine->ConnectAll(gpu)));
  return std::unique_ptr<CudaGroup>(new CudaGroup(std::move(host), std::move(engine)));
}

CudaGroup::CudaGroup(std::unique_ptr<ProcessGroup> host, std::unique_ptr<CudaEngine> engine)
    : host_(std::move(host)), engine_(std::move(engine)) {}

CudaGroup::~CudaGroup() {
  if (stamp_.inherited()) std::ignore = engine_.release();  // Its threads are the parent's.
}

absl::StatusOr<Event> CudaGroup::Start(const Collective& collective) {
  if (stamp_.inherited()) return InheritedGroupError();
  const Stream caller = CurrentStream(engine_->stream().gpu());
  Event end;
  SHOAL_RETURN_IF_ERROR(host_->RunBatch([&](ProcessGroup::Runner run) {
    SHOAL_ASSIGN_OR_RETURN(end, engine_->Start(run, collective, caller));
    return absl::OkStatus();
  }));
  return end;
}

absl::Status CudaGroup::Run(const Collective& collective) {
  SHOAL_ASSIGN_OR_RETURN(const Event end, Start(collective));
  return CurrentStream(engine_->stream().gpu()).Wait(end, Deadline::After(host_->timeout()));
}

absl::StatusOr<Event> CudaGroup::Exchange(absl::Span<const Message> sends,
                                          absl::Span<const Message> receives) {
  if (stamp_.inherited()) return InheritedGroupError();
  return engine_->Exchange(sends, receives, CurrentStream(engine_->stream().gpu()));
}

absl::Status CudaGroup::Synchronize() {
  return stamp_.inherited() ? InheritedGroupError() : engine_->Synchronize();
}

void CudaGroup::Abort() { host_->Abort(); }

absl::Status CudaGroup::failure() const {
  return stamp_.inherited() ? InheritedGroupError() : engine_->failure();
}

std::vector<Traffic> CudaGroup::traffic() const { return host_->traffic(); }

}  // namespace shoal
