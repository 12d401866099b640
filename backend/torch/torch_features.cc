// What a backend does beside its calls, where that is the business of torch's NCCL backend. In a
// process that does not use CUDA, these answer as c10d::Backend does.

#include <utility>

#include "backend/torch/shared_tensor.h"
#include "backend/torch/torch_backend.h"

namespace shoal::torch_adapter {

BackendPtr TorchBackend::nccl() const {
  return stamp_.inherited() ? nullptr : gpu_->nccl().group();
}

BackendPtr TorchBackend::NcclOnDemand() {
  return stamp_.inherited() ? nullptr : gpu_->NcclOnDemand();
}

BackendPtr TorchBackend::ConnectedNccl() const {
  return !stamp_.inherited() && gpu_->nccl().connected() ? nccl() : nullptr;
}

void TorchBackend::eagerConnectSingleDevice(at::Device device) {
  gpu_->ConnectEagerly(device, std::exchange(split_from_, nullptr));
}

void TorchBackend::setGroupUid(const std::string& name) {
  Backend::setGroupUid(name);
  if (const BackendPtr inner = nccl()) inner->setGroupUid(name);
}

bool TorchBackend::supportsTensorAlloc(c10::DeviceIndex index) {
  const BackendPtr inner = index < 0 ? nullptr : NcclOnDemand();
  return inner ? inner->supportsTensorAlloc(index) : !as_gloo_;
}

at::Tensor TorchBackend::allocateTensor(int64_t size, at::TensorOptions options) {
  if (options.device().is_cpu()) {
    return EmptyShared({size}, c10::typeMetaToScalarType(options.dtype()));
  }
  const BackendPtr inner = NcclOnDemand();
  return inner ? inner->allocateTensor(size, options) : at::empty({size}, options);
}

std::shared_ptr<c10::Allocator> TorchBackend::getMemAllocator() {
  const BackendPtr inner = NcclOnDemand();
  return inner ? inner->getMemAllocator() : Backend::getMemAllocator();
}

void TorchBackend::enableCollectivesTiming() {
  if (!stamp_.inherited()) gpu_->nccl().EnableTiming();
}

void TorchBackend::registerOnCompletionHook(
    std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) {
  const BackendPtr inner = NcclOnDemand();
  if (!inner) return Backend::registerOnCompletionHook(std::move(hook));
  inner->registerOnCompletionHook(std::move(hook));
  onCompletionHook_ = [](const auto&) {};  // Torch asks whether there is one.
}

void TorchBackend::waitForPendingWorks() {
  const BackendPtr inner = nccl();
  inner ? inner->waitForPendingWorks() : Backend::waitForPendingWorks();
}

bool TorchBackend::supportsTimeEstimation() const {
  const BackendPtr inner = ConnectedNccl();
  return inner && inner->supportsTimeEstimation();
}

#if SHOAL_TORCH_FROM(13)
void TorchBackend::suspend() {
  const BackendPtr inner = NcclOnDemand();
  inner ? inner->suspend() : Backend::suspend();
}

void TorchBackend::resume() {
  const BackendPtr inner = nccl();
  inner ? inner->resume() : Backend::resume();
}

std::unordered_map<std::string, uint64_t> TorchBackend::getMemoryStats() {
  const BackendPtr inner = nccl();
  return inner ? inner->getMemoryStats() : Backend::getMemoryStats();
}
#endif

#if SHOAL_TORCH_FROM(14)
void TorchBackend::addEphemeralTimeout(const std::chrono::milliseconds& timeout) {
  if (stamp_.inherited()) return;
  for (const BackendPtr& inner : gpu_->nccl().all()) inner->addEphemeralTimeout(timeout);
}

bool TorchBackend::supportsWindow() const {
  const BackendPtr inner = nccl();
  return inner && inner->supportsWindow();
}

c10::intrusive_ptr<c10d::Window> TorchBackend::new_window(const std::optional<at::Tensor>& tensor) {
  const BackendPtr inner = NcclOnDemand();
  return inner ? inner->new_window(tensor) : Backend::new_window(tensor);
}
#endif

#if SHOAL_TORCH_FROM(15)
void TorchBackend::startTimeEstimate() {
  const BackendPtr inner = ConnectedNccl();
  inner ? inner->startTimeEstimate() : Backend::startTimeEstimate();
  SetEstimating(true);
}

float TorchBackend::endTimeEstimate() {
  SetEstimating(false);
  const BackendPtr inner = ConnectedNccl();
  return inner ? inner->endTimeEstimate() : Backend::endTimeEstimate();
}
#endif

#if SHOAL_TORCH_FROM(16)
bool TorchBackend::collectivesTimingEnabled() const {
  const BackendPtr inner = nccl();
  return inner && inner->collectivesTimingEnabled();
}
#endif

}  // namespace shoal::torch_adapter
