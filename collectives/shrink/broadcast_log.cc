#include "collectives/shrink/broadcast_log.h"

#include <array>
#include <cstddef>

#include "base/status.h"
#include "collectives/group/layout.h"

namespace shoal {
namespace {

// The offset of a LogRecord from the start of the log, or 0 if there is none yet.
using LogLink = std::atomic<uint32_t>;

struct LogHeader {
  std::atomic<uint64_t> machine_word;
  std::atomic<uint64_t> used;  // The bytes after the header that ranks have taken for records.
  std::array<LogLink, shm::kMaxRanks> first;
};

// The note's bytes follow.
struct LogRecord {
  LogLink next;
  uint32_t size;
};

size_t FirstLinkOf(size_t index) { return offsetof(LogHeader, first) + index * sizeof(LogLink); }

}  // namespace

BroadcastLog::BroadcastLog(const Topology& topology)
    : topology_(topology), unwritten_(FirstLinkOf(topology.IndexOf(topology.rank()))) {
  for (size_t index = 0; index < topology.neighbours().size(); ++index) {
    unread_.push_back(FirstLinkOf(index));
  }
}

template <typename T>
T& BroadcastLog::At(size_t offset) const {
  const shm::GroupSegment& segment = detector_->segment();
  return segment.At<T>(segment.layout().LogAt() + offset);
}

absl::Status BroadcastLog::Open(std::shared_ptr<FailureDetector> detector) {
  detector_ = std::move(detector);
  const shm::GroupSegment& segment = detector_->segment();
  return segment.Reserve(segment.layout().LogAt(), sizeof(LogHeader));
}

absl::Status BroadcastLog::Post(absl::string_view note, absl::Span<const int> readers) {
  const shm::GroupSegment& segment = detector_->segment();
  const size_t bytes = shm::RoundUp(sizeof(LogRecord) + note.size(), alignof(LogRecord));
  const size_t offset = sizeof(LogHeader) + At<LogHeader>(0).used.fetch_add(bytes);
  if (offset + bytes > segment.layout().log_bytes()) {
    return absl::ResourceExhaustedError("the group has no room for more attempts to shrink it");
  }
  SHOAL_RETURN_IF_ERROR(segment.Reserve(segment.layout().LogAt() + offset, bytes));
  At<LogRecord>(offset).size = static_cast<uint32_t>(note.size());
  note.copy(&At<char>(offset + sizeof(LogRecord)), note.size());
  // Last, so that a rank that dies here leaves only a gap.
  At<LogLink>(std::exchange(unwritten_, offset)).store(static_cast<uint32_t>(offset));

  for (const int reader : readers) {
    if (!topology_.IsNeighbour(reader)) detector_->control().SendNote(reader, note);
  }
  return absl::OkStatus();
}

std::vector<BroadcastLog::Note> BroadcastLog::Read() {
  std::vector<Note> notes;
  if (topology_.machines() > 1) notes = detector_->control().TakeNotes();
  for (size_t index = 0; index < unread_.size(); ++index) {
    while (const size_t offset = At<LogLink>(unread_[index]).load()) {
      notes.emplace_back(
          topology_.neighbours()[index],
          std::string(&At<char>(offset + sizeof(LogRecord)), At<LogRecord>(offset).size));
      unread_[index] = offset;
    }
  }
  return notes;
}

bool BroadcastLog::HasGone(int rank) const {
  // A goodbye proves nothing here: a rank that stays sends one too, when the group fails.
  return topology_.IsNeighbour(rank) ? detector_->PresenceOf(rank) != Presence::kHere
                                     : detector_->control().Closed(rank);
}

std::atomic<uint64_t>& BroadcastLog::machine_word() const { return At<LogHeader>(0).machine_word; }

}  // namespace shoal
