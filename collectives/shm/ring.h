#ifndef SHOAL_COLLECTIVES_SHM_RING_H_
#define SHOAL_COLLECTIVES_SHM_RING_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "collectives/shm/arena.h"
#include "collectives/shm/layout.h"

namespace shoal::shm {

// One end of the stream of bytes from one rank to another. For one thread at a time. Each end
// publishes its count with release and loads the other's with acquire, so bytes are written before
// they are read, and read before they are written over.
class RingEnd {
 public:
  RingEnd(const Arena& arena, int source, int destination)
      : state_(arena.At<RingState>(arena.layout().RingStateAt(source, destination))),
        data_(&arena.At<std::byte>(arena.layout().RingAt(source, destination))),
        capacity_(arena.layout().ring_bytes()) {}

  // Copying in pieces lets the two ends work at once.
  size_t piece_bytes() const { return capacity_ / 8; }

 protected:
  // Calls `copy(ring bytes, offset, count)` on the next `size` bytes, in two runs if they wrap.
  template <typename Copy>
  void Pass(size_t size, Copy copy) {
    const size_t at = position_ & (capacity_ - 1);
    const size_t first = std::min(size, capacity_ - at);
    if (first > 0) copy(data_ + at, 0, first);
    if (size > first) copy(data_, first, size - first);
    position_ += size;
  }

  RingState& state_;
  std::byte* data_;
  size_t capacity_;
  uint64_t position_ = 0;
};

class RingWriter : public RingEnd {
 public:
  using RingEnd::RingEnd;

  // Looks at the reader's line only if the room last seen is less than `wanted`.
  size_t Room(size_t wanted) {
    if (capacity_ - (position_ - read_) < wanted)
      read_ = state_.read.load(std::memory_order_acquire);
    return capacity_ - std::min<size_t>(position_ - read_, capacity_);
  }

  void Write(const void* from, size_t size) {
    Pass(size, [&](std::byte* ring, size_t offset, size_t count) {
      std::memcpy(ring, static_cast<const std::byte*>(from) + offset, count);
    });
  }

  void Publish() { state_.written.store(position_, std::memory_order_release); }

 private:
  uint64_t read_ = 0;
};

class RingReader : public RingEnd {
 public:
  using RingEnd::RingEnd;

  size_t Available() const {
    return std::min<size_t>(state_.written.load(std::memory_order_acquire) - position_, capacity_);
  }

  void Read(void* to, size_t size) {
    Pass(size, [&](const std::byte* ring, size_t offset, size_t count) {
      std::memcpy(static_cast<std::byte*>(to) + offset, ring, count);
    });
  }

  void Publish() { state_.read.store(position_, std::memory_order_release); }
};

}  // namespace shoal::shm

#endif  // SHOAL_COLLECTIVES_SHM_RING_H_
