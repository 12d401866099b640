#include "collectives/shm/in_place.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "allocator/placement.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/shm/ranges.h"
#include "collectives/signature.h"

namespace shoal::shm {
namespace {

constexpr Extent kNoExtent;

bool Is(const Call& call, Operation operation) { return call.collective().operation == operation; }

}  // namespace

[[gnu::flatten]] uint8_t InPlace::Announce(const Call& call) {
  if (call.longest() == 0 || call.size() == 1) return 0;
  const Extents own = Extents::Of(call);
  if (own.empty()) return 0;
  // Programs pass the same buffers again and again, and a store would take the lines from peers.
  Extents& published = lockstep_.next().extents;
  if (std::memcmp(&published, &own, sizeof own) != 0) published = own;
  // A reduce gains nothing: its root would be left with all the arithmetic.
  const bool hopeful =
      call.longest() >= (Is(call, Operation::kAllReduce) ? tuning_.all_reduce_in_place_from_bytes
                                                         : tuning_.in_place_from_bytes) &&
      !Is(call, Operation::kReduce) &&
      (Is(call, Operation::kAllGather) ? own.located() : own.input.bytes > 0);
  return Signature::kPlaced | (hopeful ? Signature::kWithheld : 0);
}

const Extents* InPlace::Published(int rank) const {
  const bool placed = (lockstep_.last_head(rank).signature.flags & Signature::kPlaced) != 0;
  return placed ? &lockstep_.last(rank).extents : nullptr;
}

const Extent& InPlace::Published(int rank, Extent Extents::* side) const {
  const Extents* extents = Published(rank);
  return extents != nullptr ? extents->*side : kNoExtent;
}

absl::StatusOr<bool> InPlace::CheckOverlap(const Call& call) {
  const absl::StatusOr<bool> shared =
      shoal::CheckOverlap(call, arena_.names(), [this](int rank) { return Published(rank); });
  return shared.ok() ? shared : arena_.Fail(shared.status());
}

absl::StatusOr<bool> InPlace::TryRun(const Call& call) {
  const absl::Cleanup drop_views = [this] { std::ranges::fill(views_, Views()); };
  const int rank = call.rank();
  if (OneOutputForAll(call)) {
    CopyOrStream(tuning_.Streams(call), call.OutputFrom(rank), call.InputFor(rank).data());
  } else {
    if (!AllReadable(call)) return false;
    SHOAL_ASSIGN_OR_RETURN(const bool unanimous,
                           Vote(MapPeers(call) && WritesSpareInputs(call), call.timeout()));
    if (!unanimous) return false;
    if (Is(call, Operation::kAllReduce)) {
      SHOAL_RETURN_IF_ERROR(AllReduce(call));
    } else if (call.Takes(rank)) {
      Take(call);
    }
  }
  // The first step holds each rank back until all have finished reading. The second proves that
  // none gave up or died before then, after which its memory could have changed under the reads.
  SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
  SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
  return true;
}

bool InPlace::OneOutputForAll(const Call& call) const {
  if (!Is(call, Operation::kAllGather)) return false;
  for (int rank = 0; rank < call.size(); ++rank) {
    if (!Coincide(Published(rank, &Extents::output), Published(0, &Extents::output))) return false;
  }
  return true;
}

bool InPlace::AllReadable(const Call& call) const {
  for (int rank = 0; rank < call.size(); ++rank) {
    if (call.Gives(rank) && Published(rank, &Extents::input).bytes == 0) return false;
    if (Is(call, Operation::kAllReduce) && Published(rank, &Extents::output).bytes == 0)
      return false;
  }
  return true;
}

bool InPlace::MapPeers(const Call& call) {
  // Short, as staging is always possible, and a wait here can't see an abort.
  const Deadline deadline = Deadline::After(std::min(call.timeout(), 100 * kWatchInterval));
  const size_t parts = call.traits().input_per_rank ? call.size() : 1;
  for (int peer = 0; peer < call.size(); ++peer) {
    if (peer == call.rank() || call.OutputFrom(peer).empty()) continue;
    // The size comes from this rank's own arguments, and View checks it against the segment.
    const auto map = [&](Extent Extents::* side, std::shared_ptr<const std::byte>& view) {
      auto mapped =
          View(Published(peer, side).placement, parts * call.OutputFrom(peer).size(), deadline);
      if (absl::IsCancelled(mapped.status())) {
        arena_.Fail(Annotate(arena_.names()[call.rank()], mapped.status())).IgnoreError();
      }
      view = std::move(mapped).value_or(nullptr);
      return view != nullptr;
    };
    if (!map(&Extents::input, views_[peer].input)) return false;
    if (Is(call, Operation::kAllReduce) && !map(&Extents::output, views_[peer].output))
      return false;
  }
  return true;
}

// Staging reads a chunk of every input before it writes that chunk of any output. Reading in place
// has no such order, so a part may land on an input only where it is itself read from. A process
// maps each segment once, which lets addresses be compared.
bool InPlace::WritesSpareInputs(const Call& call) const {
  const size_t parts = call.traits().input_per_rank ? call.size() : 1;
  for (int owner = 0; owner < call.size(); ++owner) {
    const Buffer& own = call.collective().input.whole;
    const Bytes input = owner == call.rank()
                            ? Bytes(own.data, call.Gives(owner) ? own.bytes() : 0)
                            : Bytes(const_cast<std::byte*>(views_[owner].input.get()),
                                    parts * call.OutputFrom(owner).size());
    for (int giver = 0; giver < call.size(); ++giver) {
      const Bytes output = call.OutputFrom(giver);
      if (Overlap(output, input) &&
          output.data() != Source(call, call.traits().reduces ? owner : giver)) {
        return false;
      }
    }
  }
  return true;
}

absl::StatusOr<bool> InPlace::Vote(bool yes, Duration timeout) {
  if (arena_.failed()) return arena_.failure();
  lockstep_.next_head().inline_data[0] = static_cast<std::byte>(yes);
  SHOAL_RETURN_IF_ERROR(lockstep_.Advance(timeout));
  for (int rank = 0; rank < arena_.size(); ++rank) {
    if (lockstep_.last_head(rank).inline_data[0] == std::byte{0}) return false;
  }
  return true;
}

const std::byte* InPlace::Source(const Call& call, int giver) const {
  if (giver == call.rank()) return call.InputFor(giver).data();
  const size_t part = call.traits().input_per_rank ? call.rank() : 0;
  return views_[giver].input.get() + part * call.OutputFrom(giver).size();
}

// Block by block, so that a result is still in cache when the peers fetch it. Slice r of every
// input is read by rank r alone, and no other rank writes that slice until r has passed a step.
absl::Status InPlace::AllReduce(const Call& call) {
  const int rank = call.rank();
  const int size = call.size();
  const Bytes output = call.OutputFrom(rank);
  const size_t block_bytes = tuning_.step_bytes * size;
  for (size_t offset = 0; offset < output.size(); offset += block_bytes) {
    const Bytes block = Window(output, offset, block_bytes);
    const Bytes own = Slice(block, rank, size);
    reducer_.Reduce([&](int giver) { return Source(call, giver) + (own.data() - output.data()); },
                    own.size(), own.data());
    if (arena_.failed()) return arena_.failure();
    SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
    for (int turn = 1; turn < size; ++turn) {
      const int peer = (rank + turn) % size;
      const Bytes theirs = Slice(block, peer, size);
      CopyInto(theirs, views_[peer].output.get() + (theirs.data() - output.data()));
    }
  }
  return absl::OkStatus();
}

void InPlace::Take(const Call& call) {
  if (call.traits().reduces) {
    const Bytes output = call.OutputFrom(call.rank());
    reducer_.Reduce([&](int giver) { return Source(call, giver); }, output.size(), output.data());
    return;
  }
  for (int turn = 0; turn < call.size(); ++turn) {
    const int giver = (call.rank() + turn) % call.size();
    CopyOrStream(tuning_.Streams(call), call.OutputFrom(giver), Source(call, giver));
  }
}

}  // namespace shoal::shm
