#ifndef SHOAL_BACKEND_TORCH_ABORT_HOOKS_H_
#define SHOAL_BACKEND_TORCH_ABORT_HOOKS_H_

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

namespace shoal::torch_adapter {

// What torch wants to have called when a group fails, such as its flight recorder's dump. A hook
// must expect several calls, on any threads. Thread-safe.
class AbortHooks {
 public:
  void Add(int64_t id, std::function<void()> hook) {
    const std::lock_guard lock(mutex_);
    hooks_.try_emplace(id, std::move(hook));
  }

  void Remove(int64_t id) {
    std::unique_lock lock(mutex_);
    const auto removed = hooks_.extract(id);
    lock.unlock();  // Releasing a hook can take the GIL.
  }

  void Run() noexcept {
    std::unique_lock lock(mutex_);
    const std::map<int64_t, std::function<void()>> hooks = hooks_;
    lock.unlock();
    for (const auto& [id, hook] : hooks) {
      try {
        hook();
      } catch (const std::exception&) {  // The group's own failure is what is reported.
      }
    }
  }

 private:
  std::mutex mutex_;
  std::map<int64_t, std::function<void()>> hooks_;
};

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_ABORT_HOOKS_H_
