#include "collectives/shm/zero_copy.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "allocator/placement.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "collectives/shm/copy.h"
#include "collectives/shm/ranges.h"
#include "collectives/signature.h"

namespace shoal::shm {
namespace {

constexpr Extent kNoExtent;

}  // namespace

uint8_t ZeroCopy::Announce(const Call& call) {
  if (call.longest() == 0 || call.size() == 1) return 0;
  // Even empty Extents take a tenth of a small call's time to make.
  const auto any_shared = [](const Parts& parts) {
    return std::ranges::any_of(parts.buffers(), [](const Buffer& part) {
      return part.count > 0 && Locate(part.data, part.bytes()).has_value();
    });
  };
  const bool shared = (call.Sends(call.rank()) && any_shared(call.collective().input)) ||
                      (call.Receives(call.rank()) && any_shared(call.collective().output));
  return shared ? Publish(call) : 0;
}

[[gnu::flatten, gnu::noinline]] uint8_t ZeroCopy::Publish(const Call& call) {
  const Extents own = Extents::Of(call);
  if (own.empty()) return 0;
  // Programs pass the same buffers again and again, and a store would take the lines from peers.
  Extents& published = lockstep_.next().extents;
  if (std::memcmp(&published, &own, sizeof own) != 0) published = own;
  // A reduce would leave its root with all the arithmetic, which pays only if that has threads.
  const bool hopeful =
      call.longest() >= (call.traits().reduces_to_all() ? tuning_.all_reduce_zero_copy_from_bytes
                                                        : tuning_.zero_copy_from_bytes) &&
      !(call.traits().reduces && call.traits().rooted()) &&
      (call.traits().gathers_to_all() ? own.located() : own.input.bytes > 0);
  return Signature::kPlaced | (hopeful ? Signature::kWithheld : 0);
}

const Extents* ZeroCopy::Published(int rank) const {
  const bool placed = (lockstep_.last_head(rank).signature.flags & Signature::kPlaced) != 0;
  return placed ? &lockstep_.last(rank).extents : nullptr;
}

const Extent& ZeroCopy::Published(int rank, Extent Extents::* side) const {
  const Extents* extents = Published(rank);
  return extents != nullptr ? extents->*side : kNoExtent;
}

absl::StatusOr<bool> ZeroCopy::CheckOverlap(const Call& call) {
  const absl::StatusOr<bool> shared =
      shoal::CheckOverlap(call, segment_.names(), [this](int rank) { return Published(rank); });
  return shared.ok() ? shared : context_.Fail(shared.status());
}

absl::StatusOr<bool> ZeroCopy::TryRun(const Call& call, int threads, bool all_threaded) {
  const absl::Cleanup drop_views = [this] { std::ranges::fill(views_, Views()); };
  const int rank = call.rank();
  const StepRunner runner(call, tuning_, threads);
  if (OneOutputForAll(call)) {
    const Copy own = {call.OutputFrom(rank), call.InputFor(rank).data(), tuning_.Streams(call)};
    runner.Run(own.to.size(), 0, kNoReduction, [&](const auto& visit) { visit(own); });
  } else {
    if (!AllReadable(call)) return false;
    const bool overworked = call.traits().reduces && call.traits().rooted() &&
                            call.Receives(rank) && threads < call.size();
    SHOAL_ASSIGN_OR_RETURN(
        const bool unanimous,
        Vote(!overworked && MapPeers(call) && WritesSpareInputs(call), call.timeout()));
    if (!unanimous) return false;
    if (call.traits().reduces_to_all()) {
      // No slot limits these steps, so many threads can each have a large task.
      const size_t slice = all_threaded ? 8 * tuning_.threaded_step_bytes : tuning_.step_bytes;
      SHOAL_RETURN_IF_ERROR(AllReduce(call, runner, slice));
    } else if (call.Receives(rank)) {
      Take(call, runner);
    }
  }
  // The first step holds each rank back until all have finished reading. The second proves that
  // none gave up or died before then, after which its memory could have changed under the reads.
  SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
  SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
  return true;
}

bool ZeroCopy::OneOutputForAll(const Call& call) const {
  if (!call.traits().gathers_to_all()) return false;
  for (int rank = 0; rank < call.size(); ++rank) {
    if (!Coincide(Published(rank, &Extents::output), Published(0, &Extents::output))) return false;
  }
  return true;
}

bool ZeroCopy::AllReadable(const Call& call) const {
  for (int rank = 0; rank < call.size(); ++rank) {
    if (call.Sends(rank) && Published(rank, &Extents::input).bytes == 0) return false;
    if (call.traits().reduces_to_all() && Published(rank, &Extents::output).bytes == 0)
      return false;
  }
  return true;
}

bool ZeroCopy::MapPeers(const Call& call) {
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
        context_.FailHere(mapped.status()).IgnoreError();
      }
      view = std::move(mapped).value_or(nullptr);
      return view != nullptr;
    };
    if (!map(&Extents::input, views_[peer].input)) return false;
    if (call.traits().reduces_to_all() && !map(&Extents::output, views_[peer].output)) return false;
  }
  return true;
}

// Staging reads a chunk of every input before it writes that chunk of any output. Reading in place
// has no such order, so a part may land on an input only where it is itself read from. A process
// maps each segment once, which lets addresses be compared.
bool ZeroCopy::WritesSpareInputs(const Call& call) {
  const size_t parts = call.traits().input_per_rank ? call.size() : 1;
  const Buffer& own = call.collective().input.whole;
  for (int rank = 0; rank < call.size(); ++rank) {
    const Bytes output = call.OutputFrom(rank);
    inputs_[rank] = rank == call.rank() ? Bytes(own.data, call.Sends(rank) ? own.bytes() : 0)
                                        : Bytes(const_cast<std::byte*>(views_[rank].input.get()),
                                                parts * output.size());
    outputs_[rank] = output.empty() || output.data() == Source(call, rank) ? Bytes() : output;
    // A reduction has one output, which may lie on any of its sources.
    if (call.traits().reduces && Overlap(outputs_[rank], inputs_[rank])) return false;
  }
  return call.traits().reduces || !AnyOverlap(outputs_, inputs_);
}

absl::StatusOr<bool> ZeroCopy::Vote(bool yes, Duration timeout) {
  if (segment_.failed()) return context_.failure();
  lockstep_.next_head().inline_data[0] = static_cast<std::byte>(yes);
  SHOAL_RETURN_IF_ERROR(lockstep_.Advance(timeout));
  for (int rank = 0; rank < segment_.size(); ++rank) {
    if (lockstep_.last_head(rank).inline_data[0] == std::byte{0}) return false;
  }
  return true;
}

const std::byte* ZeroCopy::Source(const Call& call, int sender) const {
  if (sender == call.rank()) return call.InputFor(sender).data();
  const size_t part = call.traits().input_per_rank ? call.rank() : 0;
  return views_[sender].input.get() + part * call.OutputFrom(sender).size();
}

// Block by block, so that a result is still in cache when the peers fetch it. Slice r of every
// input is read by rank r alone, and no other rank writes that slice until r has passed a step.
absl::Status ZeroCopy::AllReduce(const Call& call, const StepRunner& runner, size_t slice_bytes) {
  const int rank = call.rank();
  const int size = call.size();
  const Bytes output = call.OutputFrom(rank);
  const size_t block_bytes = slice_bytes * size;
  Bytes last;  // The block whose slices the peers have finished.
  for (size_t start = 0;; start += block_bytes) {
    const Bytes block = Window(output, start, block_bytes);
    const Bytes own = Slice(block, rank, size);
    const auto source_of = [&](int sender) {
      return Source(call, sender) + (own.data() - output.data());
    };
    runner.Run(
        Slice(last.empty() ? block : last, 0, size).size(), own.size(),
        [&](size_t offset, size_t bytes) { reducer_.Reduce(source_of, offset, bytes, own.data()); },
        [&](const auto& visit) {
          for (int turn = 1; turn < size && !last.empty(); ++turn) {
            const int peer = (rank + turn) % size;
            const Bytes theirs = Slice(last, peer, size);
            visit(Copy{theirs, views_[peer].output.get() + (theirs.data() - output.data())});
          }
        });
    if (block.empty()) return absl::OkStatus();
    if (segment_.failed()) return context_.failure();
    SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
    last = block;
  }
}

void ZeroCopy::Take(const Call& call, const StepRunner& runner) {
  const auto source_of = [&](int sender) { return Source(call, sender); };
  if (call.traits().reduces) {
    const Bytes output = call.OutputFrom(call.rank());
    return runner.Run(
        output.size(), output.size(),
        [&](size_t offset, size_t bytes) {
          reducer_.Reduce(source_of, offset, bytes, output.data());
        },
        [](const auto&) {});
  }
  runner.Run(call.longest(), 0, kNoReduction, [&](const auto& visit) {
    for (int turn = 0; turn < call.size(); ++turn) {
      const int sender = (call.rank() + turn) % call.size();
      visit(Copy{call.OutputFrom(sender), source_of(sender), tuning_.Streams(call)});
    }
  });
}

}  // namespace shoal::shm
