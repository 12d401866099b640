#include "stream/cuda_queue.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "base/fork.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "cuda/gpu.h"

namespace shoal {
namespace {

using cuda::Gpu;

// What a stream's tasks leave for its events. They run one at a time, and are numbered from 1.
struct Outcomes {
  static constexpr uint64_t kNever = std::numeric_limits<uint64_t>::max();

  std::atomic<uint64_t> queued{0};
  std::atomic<uint64_t> failed_at{kNever};
  absl::Status failure;  // Written once, before `failed_at`.
};

struct QueuedTask {
  static void Run(void* pointer) {
    const std::unique_ptr<QueuedTask> self(static_cast<QueuedTask*>(pointer));
    absl::Status status = self->task();
    if (status.ok() || self->outcomes->failed_at.load() != Outcomes::kNever) return;
    self->outcomes->failure = std::move(status);
    self->outcomes->failed_at.store(self->number);
  }

  Task task;
  uint64_t number;
  std::shared_ptr<Outcomes> outcomes;
};

// One CUDA event. A position is the count of the tasks before it.
class CudaEvent final : public Timeline {
 public:
  CudaEvent(const absl::StatusOr<const Gpu*>& gpu, CUstream_st* stream,
            std::shared_ptr<const Outcomes> outcomes)
      : gpu_(gpu.value_or(nullptr)), outcomes_(std::move(outcomes)), recorded_(gpu.status()) {
    if (!recorded_.ok()) return;
    recorded_ = SHOAL_CUDA(*gpu_, cuEventCreate, &event_, cuda::kEventDisableTiming);
    if (recorded_.ok()) recorded_ = SHOAL_CUDA(*gpu_, cuEventRecord, event_, stream);
  }

  ~CudaEvent() override {
    if (event_ != nullptr) SHOAL_CUDA(*gpu_, cuEventDestroy_v2, event_).IgnoreError();
  }

  // After an error the GPU runs nothing more, so that counts too.
  bool Reached(uint64_t /*position*/) const override { return !absl::IsDeadlineExceeded(Query()); }

  // CUDA's own wait has no deadline, and is deaf to Ctrl-C.
  absl::Status Await(uint64_t position, Deadline deadline) const override {
    constexpr Duration kYielding = std::chrono::microseconds(200);
    constexpr Duration kLongestSleep = std::chrono::milliseconds(1);
    const Clock::time_point start = Clock::now();
    absl::Status status;
    while (absl::IsDeadlineExceeded(status = Query())) {
      if (deadline.Expired()) {
        return absl::DeadlineExceededError("timed out waiting for a CUDA stream's earlier work");
      }
      if (const Duration waited = Clock::now() - start; waited < kYielding) {
        std::this_thread::yield();
      } else {
        SHOAL_RETURN_IF_ERROR(CheckInterrupt());
        std::this_thread::sleep_for(std::min(waited / 16, kLongestSleep));
      }
    }
    return status.ok() && outcomes_->failed_at.load() <= position ? outcomes_->failure : status;
  }

  CUevent_st* cuda_handle() const override { return recorded_.ok() ? event_ : nullptr; }

 private:
  absl::Status Query() const {
    return recorded_.ok() ? SHOAL_CUDA(*gpu_, cuEventQuery, event_) : recorded_;
  }

  const Gpu* const gpu_;
  const std::shared_ptr<const Outcomes> outcomes_;
  CUevent_st* event_ = nullptr;
  absl::Status recorded_;
};

class CudaQueue final : public WorkQueue {
 public:
  CudaQueue(int index, CUstream_st* stream, bool owned)
      : index_(index), gpu_(Gpu::Get(index)), stream_(stream), owned_(owned) {}

  ~CudaQueue() override {
    if (owned_) SHOAL_CUDA(**gpu_, cuStreamDestroy_v2, stream_).IgnoreError();
  }

  absl::Status Enqueue(Task task) override {
    SHOAL_RETURN_IF_ERROR(gpu_.status());
    auto queued = std::make_unique<QueuedTask>(
        QueuedTask{std::move(task), outcomes_->queued.fetch_add(1) + 1, outcomes_});
    SHOAL_RETURN_IF_ERROR(
        SHOAL_CUDA(**gpu_, cuLaunchHostFunc, stream_, QueuedTask::Run, queued.get()));
    std::ignore = queued.release();
    return absl::OkStatus();
  }

  absl::Status Wait(const Event& event) override {
    SHOAL_RETURN_IF_ERROR(gpu_.status());
    return SHOAL_CUDA(**gpu_, cuStreamWaitEvent, stream_, event.cuda_handle(), 0);
  }

  Event Record() override {
    const uint64_t position = outcomes_->queued.load();
    return {std::make_shared<CudaEvent>(gpu_, stream_, outcomes_), position};
  }

  bool inherited() const override { return stamp_.inherited(); }
  int gpu() const override { return index_; }
  CUstream_st* cuda_handle() const override { return stream_; }

 private:
  const int index_;
  const absl::StatusOr<const Gpu*> gpu_;
  CUstream_st* const stream_;
  const bool owned_;
  const std::shared_ptr<Outcomes> outcomes_ = std::make_shared<Outcomes>();
  const ProcessStamp stamp_;
};

// One queue for each stream, so that Streams compare equal.
struct Queues {
  std::mutex mutex;
  std::map<std::pair<int, CUstream_st*>, std::weak_ptr<WorkQueue>> known;
};

std::shared_ptr<WorkQueue> Intern(int gpu, CUstream_st* handle, bool created) {
  auto& queues = PerProcess<Queues>();
  const std::lock_guard lock(queues.mutex);
  // CUDA may give a new stream the handle of one that has gone.
  std::shared_ptr<WorkQueue> queue = created ? nullptr : queues.known[{gpu, handle}].lock();
  if (queue != nullptr) return queue;
  std::erase_if(queues.known, [](const auto& entry) { return entry.second.expired(); });
  queue = std::make_shared<CudaQueue>(gpu, handle, created);
  queues.known[{gpu, handle}] = queue;
  return queue;
}

}  // namespace

absl::StatusOr<std::shared_ptr<WorkQueue>> MakeCudaQueue(int gpu, int priority) {
  SHOAL_ASSIGN_OR_RETURN(const Gpu* found, Gpu::Get(gpu));
  CUstream_st* handle = nullptr;
  SHOAL_RETURN_IF_ERROR(
      SHOAL_CUDA(*found, cuStreamCreateWithPriority, &handle, cuda::kStreamNonBlocking, priority));
  return Intern(gpu, handle, /*created=*/true);
}

std::shared_ptr<WorkQueue> FindCudaQueue(int gpu, CUstream_st* handle) {
  return Intern(gpu, handle, /*created=*/false);
}

}  // namespace shoal
