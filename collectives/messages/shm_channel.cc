#include "collectives/messages/shm_channel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "base/status.h"

namespace shoal {
namespace {

using shm::kCacheLine;

struct alignas(kCacheLine) Cell {
  Frame frame;
  std::array<std::byte, kCacheLine - sizeof(Frame)> data;
};

static_assert(sizeof(Cell) == kCacheLine && offsetof(Frame, sequence) + 4 == sizeof(Frame));

// One end of a ring.
struct Ring {
  Ring(const shm::GroupSegment& segment, int source, int destination)
      : state(segment.At<shm::RingState>(segment.layout().RingStateAt(source, destination))),
        cells(&segment.At<Cell>(segment.layout().RingAt(source, destination))),
        cell_count(segment.layout().ring_bytes() / 8 / sizeof(Cell)),
        data(reinterpret_cast<std::byte*>(cells + cell_count)),
        data_bytes(segment.layout().ring_bytes() - cell_count * sizeof(Cell)) {}

  Cell& cell() const { return cells[frames & (cell_count - 1)]; }
  std::atomic_ref<uint32_t> sequence() const { return std::atomic_ref(cell().frame.sequence); }

  // Where the next frame's data lies. It never wraps around.
  std::byte* DataOf(size_t length) const {
    return length <= sizeof(Cell::data) ? cell().data.data() : data + offset;
  }

  void Pass(size_t length) {
    ++frames;
    if (length <= sizeof(Cell::data)) return;
    const size_t lines = shm::RoundUp(length, kCacheLine);
    bytes += lines;
    offset = offset + lines >= data_bytes ? 0 : offset + lines;
  }

  shm::RingState& state;
  Cell* const cells;
  const size_t cell_count;  // A power of two.
  std::byte* const data;
  const size_t data_bytes;
  uint64_t frames = 0;  // That this end has passed, like `bytes`.
  uint64_t bytes = 0;
  size_t offset = 0;
};

class ShmChannel final : public Channel {
 public:
  ShmChannel(shm::GroupSegment& segment, int peer)
      : Channel(/*remote=*/false, kEagerBytes),
        segment_(segment),
        peer_(peer),
        event_(segment.header(peer).message_event),
        out_(segment, segment.rank(), peer),
        in_(segment, peer, segment.rank()) {}

  absl::Status Open() override {
    const shm::Layout& layout = segment_.layout();
    SHOAL_RETURN_IF_ERROR(
        segment_.Reserve(layout.RingAt(segment_.rank(), peer_), layout.ring_bytes()));
    out_.state.open.store(1, std::memory_order_release);
    return absl::OkStatus();
  }

  std::optional<size_t> Write(Frame frame, Bytes data) override {
    // Copying in pieces lets the two ends work at once.
    const size_t piece = std::clamp<size_t>(frame.bytes / 8, 2048, Frame::kLongestData);
    const size_t length =
        std::min({data.size(), piece, out_.data_bytes / 4, out_.data_bytes - out_.offset});
    if (!HasRoom(length)) {  // Only now is the reader's line worth fetching.
      frames_read_ = out_.state.frames_read.load(std::memory_order_acquire);
      bytes_read_ = out_.state.bytes_read.load(std::memory_order_acquire);
      if (!HasRoom(length)) return std::nullopt;
    }
    // The cell last and all at once: the reader polls it, and would pull it away between stores.
    if (length > 0) std::memcpy(out_.DataOf(length), data.data(), length);
    frame.length = length;
    std::memcpy(static_cast<void*>(&out_.cell().frame), &frame, offsetof(Frame, sequence));
    out_.sequence().store(out_.frames + 1, std::memory_order_release);
    out_.Pass(length);
    return length;
  }

  const Frame* Peek() override {
    // Until the ring is open, reading it would take pages that nobody has reserved.
    if (!open_ && !(open_ = in_.state.open.load(std::memory_order_acquire) != 0)) return nullptr;
    const uint32_t sequence = in_.sequence().load(std::memory_order_acquire);
    return sequence == static_cast<uint32_t>(in_.frames + 1) ? &in_.cell().frame : nullptr;
  }

  void Consume(std::byte* destination) override {
    const size_t length = in_.cell().frame.length;
    if (length > 0) std::memcpy(destination, in_.DataOf(length), length);
    in_.Pass(length);
    in_.state.bytes_read.store(in_.bytes, std::memory_order_release);
    in_.state.frames_read.store(in_.frames, std::memory_order_release);
  }

  void Notify() override { event_.Notify(); }
  void Wake() override { event_.WakeAll(); }

 private:
  bool HasRoom(size_t length) const {
    return out_.frames - frames_read_ < out_.cell_count &&
           out_.bytes - bytes_read_ + length <= out_.data_bytes;
  }

  shm::GroupSegment& segment_;
  const int peer_;
  EventCount& event_;
  Ring out_;
  Ring in_;
  uint64_t frames_read_ = 0;  // Of `out_`, when last seen, like `bytes_read_`.
  uint64_t bytes_read_ = 0;
  bool open_ = false;  // `in_`.
};

}  // namespace

std::unique_ptr<Channel> MakeShmChannel(shm::GroupSegment& segment, int peer) {
  return std::make_unique<ShmChannel>(segment, peer);
}

}  // namespace shoal
