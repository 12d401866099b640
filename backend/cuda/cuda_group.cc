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
  SHOAL_ASSIGN_OR_RETURN(
      std::unique_ptr<CudaEngine> engine,
      CudaEngine::Create(store, rank, size, gpu, options, {.nccl = true, .ipc = ipc}));
  return std::unique_ptr<CudaGroup>(new CudaGroup(std::move(engine)));
}

CudaGroup::CudaGroup(std::unique_ptr<CudaEngine> engine) : engine_(std::move(engine)) {}

CudaGroup::~CudaGroup() {
  if (stamp_.inherited()) std::ignore = engine_.release();  // Its threads are the parent's.
}

absl::StatusOr<Event> CudaGroup::Start(const Collective& collective) {
  return stamp_.inherited() ? InheritedGroupError() : engine_->Start(collective);
}

absl::Status CudaGroup::Run(const Collective& collective) {
  return stamp_.inherited() ? InheritedGroupError() : engine_->Run(collective);
}

absl::StatusOr<Event> CudaGroup::Exchange(absl::Span<const Message> sends,
                                          absl::Span<const Message> receives) {
  return stamp_.inherited() ? InheritedGroupError() : engine_->Exchange(sends, receives);
}

absl::Status CudaGroup::Synchronize() {
  return stamp_.inherited() ? InheritedGroupError() : engine_->Synchronize();
}

void CudaGroup::Abort() {
  if (!stamp_.inherited()) engine_->host().Abort();
}

absl::Status CudaGroup::failure() const {
  return stamp_.inherited() ? InheritedGroupError() : engine_->failure();
}

std::vector<Traffic> CudaGroup::traffic() const { return engine_->traffic().Read(); }

}  // namespace shoal
