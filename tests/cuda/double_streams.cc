#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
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

// Guarded by the lock of all streams.
struct CaptureInProgress {
  uint64_t number;
  int mode;
  std::thread::id thread;
  CUstream_st* origin;  // Null once the capture has ended.
  bool spoilt = false;
  shoal::cuda_double::Graph graph;
};

// Never freed, so that a stream which is used after its destruction is caught.
struct CUstream_st {
  int gpu;
  int priority = 0;
  bool destroyed = false;
  std::shared_ptr<CaptureInProgress> capture;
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
  std::shared_ptr<CaptureInProgress> capture;  // If it was last recorded in one.
};

namespace shoal::cuda_double {
namespace {

constexpr auto kLag = std::chrono::microseconds(100);
constexpr int kCaptureSpoilt = 901;
constexpr int kCaptureIsolation = 905;
constexpr int kCapturedEvent = 907;

struct Streams {
  std::mutex mutex;
  std::deque<CUstream_st> all;  // The first are the default ones.
  std::vector<std::shared_ptr<CaptureInProgress>> captures;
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
  constexpr uintptr_t kLastDefaultHandle = 2;
  const std::lock_guard lock(AllStreams().mutex);
  if (reinterpret_cast<uintptr_t>(stream) <= kLastDefaultHandle) {
    return AllStreams().all.at(CurrentGpu());
  }
  Require(!stream->destroyed, "a stream was used after it was destroyed");
  return *stream;
}

std::unique_lock<std::mutex> LockStreams() { return std::unique_lock(AllStreams().mutex); }

// This needs that lock.
int Spoil(CaptureInProgress& capture, int code) {
  capture.spoilt = true;
  return code;
}

void Await(const std::function<bool()>& ready) {
  for (auto pause = kLag; !ready(); pause = std::min(pause + kLag / 4, 20 * kLag)) {
    std::this_thread::sleep_for(pause);
  }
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
  if (const auto lock = LockStreams(); resolved.capture) {
    return resolved.capture->graph.push_back(std::move(work));
  }
  Push(resolved, std::move(work));
}

StreamState StateOf(CUstream_st* stream) {
  CUstream_st& resolved = Resolve(stream);
  const auto all = LockStreams();
  const std::lock_guard own(resolved.mutex);
  return {resolved.gpu, resolved.priority, !resolved.running,
          resolved.capture ? resolved.capture->number : 0};
}

int SynchronizeStream(CUstream_st* stream) {
  CUstream_st& resolved = Resolve(stream);
  if (const auto lock = LockStreams(); resolved.capture) {
    return Spoil(*resolved.capture, kCaptureUnsupported);
  }
  if (StateOf(stream).idle) return 0;
  const auto end = std::make_shared<std::promise<void>>();
  Push(resolved, [end] { end->set_value(); });
  end->get_future().wait();
  return 0;
}

int BeginCapture(CUstream_st* stream, int mode) {
  static uint64_t count = 0;
  CUstream_st& resolved = Resolve(stream);
  const auto lock = LockStreams();
  if (&resolved != stream || resolved.capture) return kCaptureUnsupported;
  resolved.capture = AllStreams().captures.emplace_back(
      new CaptureInProgress{++count, mode, std::this_thread::get_id(), stream});
  return 0;
}

int EndCapture(CUstream_st* stream, Graph& graph) {
  CUstream_st& resolved = Resolve(stream);
  const auto lock = LockStreams();
  const std::shared_ptr<CaptureInProgress> capture = resolved.capture;
  if (!capture || capture->origin != stream) return kInvalidValue;
  for (CUstream_st& other : AllStreams().all) {
    if (other.capture == capture) other.capture = nullptr;
  }
  std::erase(AllStreams().captures, capture);
  capture->origin = nullptr;
  graph = std::move(capture->graph);
  return capture->spoilt ? kCaptureSpoilt : 0;
}

int CheckCaptureMode() {
  constexpr int kGlobal = 0;
  const int own = CaptureModeOfThread();
  const auto lock = LockStreams();
  for (const std::shared_ptr<CaptureInProgress>& capture : AllStreams().captures) {
    if (own == cuda::kCaptureModeRelaxed || capture->mode == cuda::kCaptureModeRelaxed) continue;
    if (capture->thread == std::this_thread::get_id() ||
        (own == kGlobal && capture->mode == kGlobal)) {
      return Spoil(*capture, kCaptureUnsupported);
    }
  }
  return 0;
}

void SynchronizeGpu(int gpu) {
  std::vector<std::future<void>> ends;
  std::unique_lock lock(AllStreams().mutex);
  for (CUstream_st& stream : AllStreams().all) {
    if (const std::lock_guard own(stream.mutex); stream.gpu != gpu || !stream.running) continue;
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

void CudaDoubleHold(CUstream_st* stream, int gpu, const char* path) {
  const fake::OnGpu on_gpu(gpu);
  fake::Enqueue(stream, [file = std::string(path)] {
    fake::Await([&] { return access(file.c_str(), F_OK) == 0; });
  });
}

int cuStreamCreateWithPriority(CUstream_st** stream, unsigned flags, int priority) {
  SHOAL_NEEDS_CONTEXT();
  fake::Require(flags == kStreamNonBlocking, "Shoal's streams must be non-blocking");
  const std::lock_guard lock(fake::AllStreams().mutex);
  *stream = &fake::AllStreams().all.emplace_back();
  (*stream)->gpu = fake::CurrentGpu();
  (*stream)->priority = priority;
  return 0;
}

int cuStreamDestroy_v2(CUstream_st* stream) {
  SHOAL_NEEDS_CONTEXT();
  fake::Resolve(stream).destroyed = true;
  return 0;
}

int cuStreamIsCapturing(CUstream_st* stream, int* status) {
  SHOAL_NEEDS_CONTEXT();
  *status = fake::StateOf(stream).capture != 0;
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
  CUstream_st& resolved = fake::Resolve(stream);
  if (event->gpu != resolved.gpu) return fake::kInvalidHandle;
  fake::CheckAlive(*event);
  if (const auto lock = fake::LockStreams(); (event->capture = resolved.capture)) return 0;
  fake::Enqueue(stream, [recordings = event->recordings, number = ++event->recordings->last] {
    recordings->ended[number % recordings->ended.size()] = number;
  });
  return 0;
}

int cuEventQuery(CUevent_st* event) {
  SHOAL_NEEDS_CONTEXT();
  fake::CheckAlive(*event);
  if (const auto lock = fake::LockStreams(); event->capture) {
    return fake::Spoil(*event->capture, fake::kCapturedEvent);
  }
  if (const int code = fake::CheckCaptureMode()) return code;
  return event->recordings->Ended(event->recordings->last) ? 0 : kNotReady;
}

int cuStreamWaitEvent(CUstream_st* stream, CUevent_st* event, unsigned /*flags*/) {
  SHOAL_NEEDS_CONTEXT();
  fake::CheckAlive(*event);
  const uint64_t number = event->recordings->last;
  CUstream_st& resolved = fake::Resolve(stream);
  if (const auto lock = fake::LockStreams(); event->capture) {
    if (event->capture->origin != nullptr) resolved.capture = event->capture;  // It joins in.
    return 0;
  } else if (resolved.capture) {
    if (event->recordings->Ended(number)) return 0;
    return fake::Spoil(*resolved.capture, fake::kCaptureIsolation);
  }
  if (event->recordings->Ended(number)) return 0;
  fake::Enqueue(stream, [recordings = event->recordings, number] {
    fake::Await([&] { return recordings->Ended(number); });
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
