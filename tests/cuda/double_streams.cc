#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "tests/cuda/double.h"

// Never freed, so that a stream which is used after its destruction is caught.
struct CUstream_st {
  int gpu;
  bool destroyed = false;
  std::mutex mutex;
  std::deque<std::function<void()>> work;
  bool running = false;
};

namespace {

// In shared memory. Each recording has a number, and ends by itself.
struct Recordings {
  std::atomic<uint64_t> last;
  std::atomic<bool> destroyed;
  std::array<std::atomic<uint64_t>, 256> ended;

  bool Ended(uint64_t number) const { return ended[number % ended.size()] >= number; }
};

struct EventName {
  pid_t process;
  int fd;
};

}  // namespace

struct CUevent_st {
  int gpu;
  int fd;  // Of an interprocess event that this process made, or -1.
  std::shared_ptr<Recordings> recordings;
};

namespace shoal::cuda_double {
namespace {

constexpr auto kLag = std::chrono::microseconds(100);

struct Streams {
  std::mutex mutex;
  std::deque<CUstream_st> all;  // The first are the default ones.
};

Streams& AllStreams() {
  static Streams* const streams = [] {
    auto* made = new Streams;
    for (int gpu = 0; gpu < kGpus; ++gpu) made->all.emplace_back().gpu = gpu;
    return made;
  }();
  return *streams;
}

CUstream_st& Resolve(CUstream_st* stream) {
  const std::lock_guard lock(AllStreams().mutex);
  if (stream == nullptr) return AllStreams().all.at(CurrentGpu());
  Require(!stream->destroyed, "a stream was used after it was destroyed");
  return *stream;
}

void Push(CUstream_st& stream, std::function<void()> work) {
  const std::lock_guard lock(stream.mutex);
  stream.work.push_back(std::move(work));
  if (std::exchange(stream.running, true)) return;
  std::thread([&stream] {
    std::this_thread::sleep_for(kLag);
    std::unique_lock lock(stream.mutex);
    while (!stream.work.empty()) {
      std::function<void()> next = std::move(stream.work.front());
      stream.work.pop_front();
      lock.unlock();
      std::exchange(next, nullptr)();
      lock.lock();
    }
    stream.running = false;
  }).detach();
}

std::shared_ptr<Recordings> MapRecordings(int fd) {
  void* memory = mmap(nullptr, sizeof(Recordings), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  return {static_cast<Recordings*>(memory), [](Recordings* r) { munmap(r, sizeof *r); }};
}

void CheckAlive(const CUevent_st& event) {
  Require(!event.recordings->destroyed, "an event was used after its exporter destroyed it");
}

}  // namespace

void Enqueue(CUstream_st* stream, std::function<void()> work) {
  CUstream_st& resolved = Resolve(stream);
  Require(resolved.gpu == CurrentGpu(), "a stream was used under another GPU's context");
  Push(resolved, std::move(work));
}

void SynchronizeGpu(int gpu) {
  std::vector<std::future<void>> ends;
  std::unique_lock lock(AllStreams().mutex);
  for (CUstream_st& stream : AllStreams().all) {
    if (stream.gpu != gpu) continue;
    const auto end = std::make_shared<std::promise<void>>();
    ends.push_back(end->get_future());
    Push(stream, [end] { end->set_value(); });
  }
  lock.unlock();
  for (const std::future<void>& end : ends) end.wait();
}

}  // namespace shoal::cuda_double

namespace shoal::cuda {

namespace fake = cuda_double;

int cuStreamCreateWithPriority(CUstream_st** stream, unsigned flags, int /*priority*/) {
  SHOAL_NEEDS_CONTEXT();
  fake::Require(flags == kStreamNonBlocking, "Shoal's streams must be non-blocking");
  const std::lock_guard lock(fake::AllStreams().mutex);
  *stream = &fake::AllStreams().all.emplace_back();
  (*stream)->gpu = fake::CurrentGpu();
  return 0;
}

int cuStreamDestroy_v2(CUstream_st* stream) {
  SHOAL_NEEDS_CONTEXT();
  fake::Resolve(stream).destroyed = true;
  return 0;
}

int cuStreamIsCapturing(CUstream_st* /*stream*/, int* status) {
  SHOAL_NEEDS_CONTEXT();
  *status = 0;
  return 0;
}

int cuLaunchHostFunc(CUstream_st* stream, void (*function)(void*), void* argument) {
  SHOAL_NEEDS_CONTEXT();
  fake::Enqueue(stream, [=] {
    fake::SetInHostFunction(true);
    function(argument);
    fake::SetInHostFunction(false);
  });
  return 0;
}

int cuEventCreate(CUevent_st** event, unsigned flags) {
  SHOAL_NEEDS_CONTEXT();
  if ((flags & kEventInterprocess) == 0) {
    *event = new CUevent_st{fake::CurrentGpu(), -1, std::make_shared<Recordings>()};
    return 0;
  }
  if ((flags & kEventDisableTiming) == 0) return fake::kInvalidValue;
  const int fd = memfd_create("cuda-double-event", MFD_CLOEXEC);
  if (ftruncate(fd, sizeof(Recordings)) != 0) return kOutOfMemory;
  *event = new CUevent_st{fake::CurrentGpu(), fd, fake::MapRecordings(fd)};
  return 0;
}

int cuEventDestroy_v2(CUevent_st* event) {
  SHOAL_NEEDS_CONTEXT();
  if (event->fd >= 0) {
    event->recordings->destroyed = true;
    close(event->fd);
  }
  delete event;
  return 0;
}

int cuEventRecord(CUevent_st* event, CUstream_st* stream) {
  SHOAL_NEEDS_CONTEXT();
  if (event->gpu != fake::Resolve(stream).gpu) return fake::kInvalidHandle;
  fake::CheckAlive(*event);
  fake::Enqueue(stream, [recordings = event->recordings, number = ++event->recordings->last] {
    recordings->ended[number % recordings->ended.size()] = number;
  });
  return 0;
}

int cuEventQuery(CUevent_st* event) {
  SHOAL_NEEDS_CONTEXT();
  fake::CheckAlive(*event);
  return event->recordings->Ended(event->recordings->last) ? 0 : kNotReady;
}

int cuStreamWaitEvent(CUstream_st* stream, CUevent_st* event, unsigned /*flags*/) {
  SHOAL_NEEDS_CONTEXT();
  fake::CheckAlive(*event);
  fake::Enqueue(stream, [recordings = event->recordings, number = event->recordings->last.load()] {
    while (!recordings->Ended(number)) std::this_thread::sleep_for(fake::kLag);
  });
  return 0;
}

int cuIpcGetEventHandle(IpcHandle* handle, CUevent_st* event) {
  SHOAL_NEEDS_CONTEXT();
  if (event->fd < 0) return fake::kInvalidHandle;
  const EventName name = {getpid(), event->fd};
  *handle = {};
  std::memcpy(handle->data(), &name, sizeof name);
  return 0;
}

int cuIpcOpenEventHandle(CUevent_st** event, IpcHandle handle) {
  SHOAL_NEEDS_CONTEXT();
  EventName name = {};
  std::memcpy(&name, handle.data(), sizeof name);
  if (name.process == getpid()) return fake::kInvalidContext;
  const int fd = fake::OpenPeersDescriptor(name.process, name.fd);
  if (fd < 0) return fake::kInvalidHandle;
  *event = new CUevent_st{fake::CurrentGpu(), -1, fake::MapRecordings(fd)};
  close(fd);
  return 0;
}

}  // namespace shoal::cuda
