#include "backend/torch/started_call.h"

#include <algorithm>
#include <utility>

#include "base/fork.h"

namespace shoal::torch_adapter {
namespace {

struct StartedCalls {
  std::mutex mutex;
  std::vector<std::weak_ptr<StartedCall>> calls;
  size_t prune_at = 0;
};

}  // namespace

std::shared_ptr<StartedCall> StartedCall::Start(HeldTensors tensors, bool is_send, Starter start) {
  auto call = std::make_shared<StartedCall>(std::move(tensors), is_send, start);
  auto& started = PerProcess<StartedCalls>();
  const std::lock_guard lock(started.mutex);
  if (started.calls.size() >= started.prune_at) {
    std::erase_if(started.calls, [](const auto& other) { return other.expired(); });
    started.prune_at = 2 * started.calls.size() + 4;
  }
  started.calls.push_back(call);
  return call;
}

std::vector<std::shared_ptr<StartedCall>> StartedCall::Using(const c10::Storage& storage) {
  auto& started = PerProcess<StartedCalls>();
  std::unique_lock lock(started.mutex);
  const std::vector<std::weak_ptr<StartedCall>> all = started.calls;
  lock.unlock();
  const auto same = [&](const at::Tensor& tensor) {
    return tensor.defined() && tensor.has_storage() && tensor.storage().is_alias_of(storage);
  };
  std::vector<std::shared_ptr<StartedCall>> found;
  for (const std::weak_ptr<StartedCall>& entry : all) {
    std::shared_ptr<StartedCall> call = entry.lock();
    if (call && (std::ranges::any_of(call->tensors.inputs, same) ||
                 std::ranges::any_of(call->tensors.outputs, same))) {
      found.push_back(std::move(call));
    }
  }
  return found;
}

void StartedCall::WriteBack() {
  if (!tensors.message || !tensors.message->is_copy()) return;
  const std::lock_guard lock(mutex_);
  if (!std::exchange(written_, true) && work.Wait().ok()) tensors.message->WriteBack();
}

}  // namespace shoal::torch_adapter
