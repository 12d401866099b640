#include "collectives/messages/shm_channel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "base/status.h"
#include "collectives/shm/copy.h"

namespace shoal {
namespace {

using shm::kCacheLine;

struct alignas(kCacheLine) Cell {
  Frame frame;
  std::array<std::byte, kCacheLine - sizeof(Frame)> data;
};

static_assert(sizeof(Cell) == kCacheLine && offsetof(Frame, sequence) + 4 == sizeof(Frame));

// In a frame's sequence number: its data lies in the traded area.
constexpr uint32_t kTraded = 1U << 31;

constexpr size_t kPrefetchBytes = 8 * kCacheLine;

// The traded area is the second half of the ring from the lower rank to the higher.
size_t TradedBytes(const shm::Layout& layout) { return layout.ring_bytes() / 2; }

// One end of a ring.
struct Ring {
  Ring(const shm::GroupSegment& segment, int source, int destination)
      : state(segment.At<shm::RingState>(segment.layout().RingStateAt(source, destination))),
        cells(&segment.At<Cell>(segment.layout().RingAt(source, destination))),
        cell_count(segment.layout().ring_bytes() / 16 / sizeof(Cell)),
        data(reinterpret_cast<std::byte*>(cells + cell_count)),
        data_bytes(segment.layout().ring_bytes() - cell_count * sizeof(Cell) -
                   (source < destination ? TradedBytes(segment.layout()) : 0)) {}

  Cell& cell() const { return cells[frames & (cell_count - 1)]; }
  std::atomic_ref<uint32_t> sequence() const { return std::atomic_ref(cell().frame.sequence); }
  uint32_t next_sequence() const { return (frames + 1) & ~kTraded; }

  // Where the next frame's data lies, unless it is traded. It never wraps around.
  std::byte* DataOf(size_t length) const {
    return length <= sizeof(Cell::data) ? cell().data.data() : data + offset;
  }

  // Moves the data to its spare area, if it has one. Each end calls this before any data passes.
  void Settle(const shm::GroupSegment& segment, int source) {
    settled = true;
    const uint32_t spare = state.spare.load(std::memory_order_relaxed);
    if (spare == 0) return;
    data = &segment.At<std::byte>(segment.layout().SpareAt(source, spare - 1));
    data_bytes = shm::Layout::kSpareBytes;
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
  std::byte* data;
  size_t data_bytes;
  uint64_t frames = 0;  // That this end has passed, like `bytes`.
  uint64_t bytes = 0;
  size_t offset = 0;
  bool settled = false;
};

class ShmChannel final : public Channel {
 public:
  ShmChannel(shm::GroupSegment& segment, int peer, const shm::Tuning& tuning)
      :  // A rendezvous costs two trips between the cores, which show until the data is this large.
        Channel(/*remote=*/false, std::max(kEagerBytes, TradedBytes(segment.layout()))),
        segment_(segment),
        peer_(peer),
        tuning_(tuning),
        event_(segment.header(peer).message_event),
        active_word_(segment.header(peer).active_peers[segment.rank() / 64]),
        active_bit_(uint64_t{1} << segment.rank() % 64),
        out_(segment, segment.rank(), peer),
        in_(segment, peer, segment.rank()),
        traded_(segment.rank() < peer ? out_.data + out_.data_bytes : in_.data + in_.data_bytes),
        traded_size_(TradedBytes(segment.layout())),
        holds_traded_(segment.rank() < peer) {}

  // A ring that carries only tiny messages, as a monitored barrier's do, takes pages for its cells.
  absl::Status Prepare(size_t bytes) override {
    if (Prepared(bytes)) return absl::OkStatus();
    const shm::Layout& layout = segment_.layout();
    const bool whole = bytes > sizeof(Cell::data);
    SHOAL_RETURN_IF_ERROR(
        segment_.Reserve(layout.RingAt(segment_.rank(), peer_),
                         whole ? layout.ring_bytes() : out_.cell_count * sizeof(Cell)));
    if (uint32_t& taken = segment_.own_header().spares_taken; whole && taken < layout.spares()) {
      SHOAL_RETURN_IF_ERROR(
          segment_.Reserve(layout.SpareAt(segment_.rank(), taken), shm::Layout::kSpareBytes));
      out_.state.spare.store(++taken, std::memory_order_relaxed);  // The next frame releases it.
      out_.Settle(segment_, segment_.rank());
    }
    prepared_bytes_ = whole ? SIZE_MAX : sizeof(Cell::data);
    out_.state.open.store(1, std::memory_order_release);
    return absl::OkStatus();
  }

  std::optional<size_t> Write(Frame frame, Bytes data) override {
    const bool trades =
        holds_traded_ &&
        (traded_bytes_ == 0 ? data.size() == frame.bytes && frame.bytes > sizeof(Cell::data)
                            : frame.type == Frame::Type::kData && frame.id == traded_id_);
    const size_t length =
        std::min(data.size(), trades ? std::min(PieceOf(frame), traded_size_ - traded_bytes_)
                                     : RingPieceOf(frame));
    const size_t in_ring = trades ? 0 : length;
    if (!HasRoom(in_ring)) {  // Only now is the reader's line worth fetching.
      frames_read_ = out_.state.frames_read.load(std::memory_order_acquire);
      bytes_read_ = out_.state.bytes_read.load(std::memory_order_acquire);
      if (!HasRoom(in_ring)) return std::nullopt;
    }
    frame.length = length;
    if (length > 0)
      std::memcpy(trades ? PassTraded(frame) : out_.DataOf(length), data.data(), length);
    // The cell last and all at once: the reader polls it, and would pull it away between stores.
    std::memcpy(static_cast<void*>(&out_.cell().frame), &frame, offsetof(Frame, sequence));
    out_.sequence().store(out_.next_sequence() | (trades ? kTraded : 0), std::memory_order_release);
    out_.Pass(in_ring);
    return length;
  }

  bool WriteWhole(const Frame& frame, Bytes data) override {
    return Prepared(data.size()) && data.size() <= RingPieceOf(frame) && Write(frame, data);
  }

  const Frame* Peek() override {
    // Until the ring is open, reading it would take pages that nobody has reserved.
    if (!open_ && !(open_ = in_.state.open.load(std::memory_order_acquire) != 0)) return nullptr;
    const uint32_t sequence = in_.sequence().load(std::memory_order_acquire);
    if ((sequence & ~kTraded) != in_.next_sequence()) return nullptr;
    const size_t length = in_.cell().frame.length;
    if (!in_.settled && length > sizeof(Cell::data)) in_.Settle(segment_, peer_);
    // The first of the data can cross between the cores while the frame is matched.
    const std::byte* data =
        (sequence & kTraded) != 0 ? traded_ + traded_bytes_ : in_.DataOf(length);
    for (size_t offset = 0; offset < std::min(length, kPrefetchBytes); offset += kCacheLine) {
      __builtin_prefetch(data + offset);
    }
    return &in_.cell().frame;
  }

  void Consume(std::byte* destination) override {
    const Frame& frame = in_.cell().frame;
    const size_t length = frame.length;
    const bool traded = (frame.sequence & kTraded) != 0;
    if (length > 0) {
      // A receiver usually reads its message next, so that stays in cache if it alone fits there.
      shm::Copy{.to = {destination, length},
                .from = traded ? PassTraded(frame) : in_.DataOf(length),
                .streams = tuning_.Streams(frame.bytes, frame.bytes),
                .claims = !traded && frame.bytes >= tuning_.claim_from_bytes}
          .Run();
    }
    in_.Pass(traded ? 0 : length);
    in_.state.bytes_read.store(in_.bytes, std::memory_order_release);
    in_.state.frames_read.store(in_.frames, std::memory_order_release);
  }

  void Notify() override {
    // Its fence pairs with the one in ActivePeers: this sees that the bit has been cleared, or else
    // the peer's last look at the rings sees what has moved.
    event_.Notify();
    if ((active_word_.load(std::memory_order_relaxed) & active_bit_) != 0) return;
    active_word_.fetch_or(active_bit_);
    event_.Notify();
  }

  void Wake() override {
    active_word_.fetch_or(active_bit_);
    event_.WakeAll();
  }

 private:
  bool Prepared(size_t bytes) const { return prepared_bytes_ > 0 && bytes <= prepared_bytes_; }

  // Copying in pieces lets the two ends work at once, but each piece costs a transfer of its cell.
  static size_t PieceOf(const Frame& frame) {
    constexpr size_t kLongestWhole = size_t{16} << 10;
    if (frame.bytes <= kLongestWhole) return kLongestWhole;
    return std::min(
        shm::RoundUp(frame.bytes / (frame.bytes < 2 * kLongestWhole ? 2 : 4) + 1, kCacheLine),
        Frame::kLongestData);
  }

  size_t RingPieceOf(const Frame& frame) const {
    return std::min({PieceOf(frame), out_.data_bytes / 4, out_.data_bytes - out_.offset});
  }

  bool HasRoom(size_t length) const {
    return out_.frames - frames_read_ < out_.cell_count &&
           out_.bytes - bytes_read_ + length <= out_.data_bytes;
  }

  // Where `frame`'s data lies in the traded area, which changes hands once it is full, or the
  // message has ended.
  std::byte* PassTraded(const Frame& frame) {
    std::byte* const place = traded_ + traded_bytes_;
    traded_id_ = frame.id;
    traded_bytes_ += frame.length;
    if (traded_bytes_ == std::min<size_t>(frame.bytes, traded_size_)) {
      traded_bytes_ = 0;
      holds_traded_ = !holds_traded_;
    }
    return place;
  }

  shm::GroupSegment& segment_;
  const int peer_;
  const shm::Tuning& tuning_;
  EventCount& event_;
  std::atomic<uint64_t>& active_word_;  // The peer's, with this rank's bit.
  const uint64_t active_bit_;
  Ring out_;
  Ring in_;
  uint64_t frames_read_ = 0;  // Of `out_`, when last seen, like `bytes_read_`.
  uint64_t bytes_read_ = 0;
  size_t prepared_bytes_ = 0;
  bool open_ = false;  // `in_`.

  std::byte* const traded_;
  const size_t traded_size_;
  bool holds_traded_;
  size_t traded_bytes_ = 0;  // Of the message that is passing through it, like `traded_id_`.
  uint64_t traded_id_ = 0;
};

}  // namespace

std::unique_ptr<Channel> MakeShmChannel(shm::GroupSegment& segment, int peer,
                                        const shm::Tuning& tuning) {
  return std::make_unique<ShmChannel>(segment, peer, tuning);
}

}  // namespace shoal
