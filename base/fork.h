// What keeps Shoal sound across fork(). A child has none of its parent's threads, and inherits
// locks that those threads may have held, so it must neither use nor destroy its parent's objects.

#ifndef SHOAL_BASE_FORK_H_
#define SHOAL_BASE_FORK_H_

#include <atomic>
#include <cstdint>
#include <utility>

#include "absl/functional/function_ref.h"

namespace shoal {

// Remembers which process made an object.
class ProcessStamp {
 public:
  ProcessStamp();

  // True in a child forked since the stamp was made. Costs no system call.
  bool inherited() const { return generation_ != current_.load(std::memory_order_relaxed); }

 private:
  static std::atomic<uint64_t> current_;

  uint64_t generation_;
};

// This process's one T, made on first use and never destroyed. A forked child gets a new one.
// Two threads may race to make it, and the loser's is destroyed: keep T's constructor cheap.
template <typename T>
T& PerProcess() {
  struct Instance {
    ProcessStamp stamp;
    T value;
  };
  static std::atomic<Instance*> instance{nullptr};
  Instance* seen = instance.load(std::memory_order_acquire);
  if (seen != nullptr && !seen->stamp.inherited()) [[likely]] {
    return seen->value;
  }
  auto* made = new Instance;
  if (instance.compare_exchange_strong(seen, made, std::memory_order_acq_rel)) return made->value;
  delete made;
  return seen->value;
}

// Owns a descriptor that a forked child closes at once: one whose closing tells a peer that this
// process is gone, which a long-lived child would otherwise hide.
class UninheritedFd {
 public:
  // `open` returns a descriptor, or -1 with errno set. It must not block: no thread can fork
  // while it runs.
  static UninheritedFd Open(absl::FunctionRef<int()> open);

  UninheritedFd() = default;
  UninheritedFd(UninheritedFd&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), stamp_(other.stamp_) {}
  UninheritedFd& operator=(UninheritedFd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(stamp_, other.stamp_);
    return *this;
  }
  ~UninheritedFd();

  int get() const { return stamp_.inherited() ? -1 : fd_; }
  bool valid() const { return get() >= 0; }

 private:
  int fd_ = -1;
  ProcessStamp stamp_;
};

}  // namespace shoal

#endif  // SHOAL_BASE_FORK_H_
