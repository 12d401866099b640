// Implements shoal/process_group.h.

#include "backend/api/conversions.h"

namespace shoal::v1 {
namespace {

absl::Status RunThrough(const ProcessGroup::Batch& batch, shoal::ProcessGroup::Runner run) {
  return Access::Core(batch([run](const Collective& collective) {
    return Access::Wrap(run(CoreCollective(collective).WithExecutor()));
  }));
}

}  // namespace

bool Work::done() const { return impl_->core.done(); }

Status Work::Wait() const { return Access::Wrap(impl_->core.Wait()); }

Status Work::Wait(Duration timeout) const { return Access::Wrap(impl_->core.Wait(timeout)); }

void Work::OnDone(std::function<void(const Status&)> callback) const {
  impl_->core.OnDone([callback = std::move(callback)](const absl::Status& status) {
    callback(Access::Wrap(status));
  });
}

int Work::source() const { return impl_->core.source(); }

struct ProcessGroup::Impl {
  static std::unique_ptr<ProcessGroup> Wrap(std::unique_ptr<shoal::ProcessGroup> core) {
    return std::unique_ptr<ProcessGroup>(
        new ProcessGroup(std::make_unique<Impl>(Impl{std::move(core)})));
  }

  std::unique_ptr<shoal::ProcessGroup> core;
};

StatusOr<std::unique_ptr<ProcessGroup>> ProcessGroup::Create(Store& store, int rank, int size,
                                                             const GroupOptions& options) {
  CoreStore core_store(store);
  return ToPublic(shoal::ProcessGroup::Create(core_store, rank, size, ToCore(options)), Impl::Wrap);
}

ProcessGroup::ProcessGroup(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

ProcessGroup::~ProcessGroup() = default;

int ProcessGroup::rank() const { return impl_->core->rank(); }

int ProcessGroup::size() const { return impl_->core->size(); }

std::vector<int> ProcessGroup::global_ranks() const { return impl_->core->global_ranks(); }

Status ProcessGroup::Run(const Collective& collective) {
  return Access::Wrap(impl_->core->Run(CoreCollective(collective).WithExecutor()));
}

Work ProcessGroup::Start(const Collective& collective) {
  return Access::Wrap(impl_->core->Start(CoreCollective(collective).get()));
}

Status ProcessGroup::RunBatch(const Batch& batch) {
  return Access::Wrap(impl_->core->RunBatch(
      [&](shoal::ProcessGroup::Runner run) { return RunThrough(batch, run); }));
}

Work ProcessGroup::StartBatch(Batch batch) {
  return Access::Wrap(
      impl_->core->StartBatch([batch = std::move(batch)](shoal::ProcessGroup::Runner run) {
        return RunThrough(batch, run);
      }));
}

Work ProcessGroup::Send(ConstBuffer buffer, int destination, int tag) {
  return Access::Wrap(impl_->core->Send(ToCore(buffer), destination, tag));
}

Work ProcessGroup::Receive(Buffer buffer, int source, int tag, ReceiveOptions options) {
  return Access::Wrap(impl_->core->ReceiveWith(ToCore(buffer), source, tag,
                                               {.allow_shorter = options.allow_shorter}));
}

Status ProcessGroup::MonitoredBarrier(Duration timeout, std::vector<int>* late,
                                      BarrierMonitor monitor) {
  return Access::Wrap(impl_->core->MonitoredBarrierWith(
      timeout, late, static_cast<shoal::BarrierMonitor>(monitor)));
}

void ProcessGroup::SetDescription(std::string_view description) {
  impl_->core->SetDescription(ToCore(description));
}

Duration ProcessGroup::timeout() const { return impl_->core->timeout(); }

void ProcessGroup::SetTimeout(Duration timeout) { impl_->core->SetTimeout(timeout); }

void ProcessGroup::Abort(std::string_view reason) { impl_->core->Abort(ToCore(reason)); }

void ProcessGroup::Shutdown(Duration grace) { impl_->core->Shutdown(grace); }

StatusOr<std::unique_ptr<ProcessGroup>> ProcessGroup::Shrink(const std::vector<int>& excluded) {
  return ToPublic(impl_->core->Shrink(excluded), Impl::Wrap);
}

Status ProcessGroup::failure() const { return Access::Wrap(impl_->core->failure()); }

uint64_t ProcessGroup::calls() const { return impl_->core->calls(); }

std::vector<Traffic> ProcessGroup::traffic() const { return ToPublic(impl_->core->traffic()); }

}  // namespace shoal::v1
