// Implements shoal/stream.h.

#include "backend/api/conversions.h"
#include "stream/copy.h"

namespace shoal::v1 {

bool Event::Query() const { return Access::Core(*this).Query(); }

Status Event::Synchronize(Duration timeout) const {
  return Access::Wrap(Access::Core(*this).Synchronize(Deadline::After(timeout)));
}

CUevent_st* Event::cuda_handle() const { return Access::Core(*this).cuda_handle(); }

Stream Stream::Host() { return Access::Wrap(shoal::Stream::Host()); }

StatusOr<Stream> Stream::Cuda(int gpu, int priority) {
  return ToPublic(shoal::Stream::Cuda(gpu, priority),
                  [](shoal::Stream core) { return Access::Wrap(std::move(core)); });
}

Stream Stream::FromCuda(int gpu, CUstream_st* handle) {
  return Access::Wrap(shoal::Stream::FromCuda(gpu, handle));
}

Status Stream::Enqueue(std::function<Status()> task) const {
  return Access::Wrap(
      Access::Core(*this).Enqueue([task = std::move(task)] { return Access::Core(task()); }));
}

Status Stream::Wait(const Event& event, Duration timeout) const {
  return Access::Wrap(Access::Core(*this).Wait(Access::Core(event), Deadline::After(timeout)));
}

Event Stream::Record() const { return Access::Wrap(Access::Core(*this).Record()); }

bool Stream::is_default() const { return Access::Core(*this).is_default(); }

int Stream::gpu() const { return Access::Core(*this).gpu(); }

CUstream_st* Stream::cuda_handle() const { return Access::Core(*this).cuda_handle(); }

bool Stream::operator==(const Stream& other) const {
  return Access::Core(*this) == Access::Core(other);
}

Stream CurrentStream(int gpu) { return Access::Wrap(shoal::CurrentStream(gpu)); }

StreamGuard::StreamGuard(const Stream& stream)
    : previous_(Access::Wrap(ExchangeCurrentStream(Access::Core(stream)))) {}

StreamGuard::~StreamGuard() { ExchangeCurrentStream(Access::Core(previous_)); }

Status Copy(void* destination, const void* source, size_t bytes, const Stream& stream) {
  return Access::Wrap(shoal::Copy(destination, source, bytes, Access::Core(stream)));
}

}  // namespace shoal::v1
