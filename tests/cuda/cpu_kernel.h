// collectives/cuda_ipc/kernel.h on CPU threads.

#ifndef SHOAL_TESTS_CUDA_CPU_KERNEL_H_
#define SHOAL_TESTS_CUDA_CPU_KERNEL_H_

#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "collectives/cuda_ipc/kernel.h"

namespace shoal::testing {

class CpuBlock {
 public:
  CpuBlock(int number, int blocks, int threads)
      : number_(number), blocks_(blocks), threads_(threads) {}

  // Returns when all of its threads have.
  void Run(const cuda_ipc::Arguments& arguments) {
    std::vector<std::jthread> threads;
    threads.reserve(threads_);
    for (int index = 0; index < threads_; ++index) {
      threads.emplace_back([&, index] {
        Thread thread = {*this, index};
        cuda_ipc::Kernel(arguments, thread).Run();
      });
    }
  }

 private:
  struct Thread {
    int block() const { return of.number_; }
    int blocks() const { return of.blocks_; }
    int index() const { return number; }
    int count() const { return of.threads_; }
    bool Any(bool value) const { return of.Any(value); }

    static uint64_t Now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
    static uint64_t Acquire(uint64_t& word) {
      std::this_thread::yield();
      return std::atomic_ref(word).load(std::memory_order_acquire);
    }
    static void Release(uint64_t& word, uint64_t value) {
      std::atomic_ref(word).store(value, std::memory_order_release);
    }
    static float FromHalf(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
    static uint16_t ToHalf(float value) {
      return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
    }

    CpuBlock& of;
    int number;
  };

  bool Any(bool value) {
    std::unique_lock lock(mutex_);
    any_ |= value;
    if (++arrived_ == threads_) {
      arrived_ = 0;
      result_ = std::exchange(any_, false);
      ++round_;
      passed_.notify_all();
    } else {
      passed_.wait(lock, [&, round = round_] { return round_ != round; });
    }
    return result_;
  }

  const int number_;
  const int blocks_;
  const int threads_;
  std::mutex mutex_;
  std::condition_variable passed_;
  int arrived_ = 0;
  int round_ = 0;
  bool any_ = false;
  bool result_ = false;
};

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CUDA_CPU_KERNEL_H_
