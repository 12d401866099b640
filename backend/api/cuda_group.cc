// Implements shoal/cuda_group.h.

#include "backend/cuda/cuda_group.h"

#include "backend/api/conversions.h"

namespace shoal::v1 {
namespace {

template <typename T>
std::vector<shoal::Message> CoreMessages(std::span<const T> messages) {
  std::vector<shoal::Message> core;
  for (const T& message : messages) core.push_back({ToCore(message.buffer), message.peer});
  return core;
}

Event PublicEvent(shoal::Event core) { return Access::Wrap(std::move(core)); }

}  // namespace

struct CudaGroup::Impl {
  std::unique_ptr<shoal::CudaGroup> core;
};

StatusOr<std::unique_ptr<CudaGroup>> CudaGroup::Create(Store& store, int rank, int size, int gpu,
                                                       const GroupOptions& options) {
  const auto wrap = [](auto core) {
    return std::unique_ptr<CudaGroup>(new CudaGroup(std::make_unique<Impl>(Impl{std::move(core)})));
  };
  CoreStore core_store(store);
  return ToPublic(shoal::CudaGroup::Create(core_store, rank, size, gpu, ToCore(options)), wrap);
}

CudaGroup::CudaGroup(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

CudaGroup::~CudaGroup() = default;

StatusOr<Event> CudaGroup::Start(const Collective& collective) {
  return ToPublic(impl_->core->Start(CoreCollective(collective).get()), PublicEvent);
}

Status CudaGroup::Run(const Collective& collective) {
  return Access::Wrap(impl_->core->Run(CoreCollective(collective).get()));
}

StatusOr<Event> CudaGroup::Exchange(std::span<const SendMessage> sends,
                                    std::span<const ReceiveMessage> receives) {
  return ToPublic(impl_->core->Exchange(CoreMessages(sends), CoreMessages(receives)), PublicEvent);
}

Status CudaGroup::Synchronize() { return Access::Wrap(impl_->core->Synchronize()); }

void CudaGroup::Abort() { impl_->core->Abort(); }

Status CudaGroup::failure() const { return Access::Wrap(impl_->core->failure()); }

std::vector<Traffic> CudaGroup::traffic() const { return ToPublic(impl_->core->traffic()); }

}  // namespace shoal::v1
