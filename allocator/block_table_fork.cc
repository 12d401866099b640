// How blocks cross a fork. The child maps the same pages as its parent, so each block that it
// inherits must be pinned for it. It writes its own references into the ledgers before fork()
// returns in it, and the parent, which pins the blocks meanwhile, waits for that. From then on the
// child is a receiver like any other: it can drop a block, pass it on, or outlive its parent.

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>

#include "allocator/block_table.h"

namespace shoal::allocator {
namespace {

// The child needs microseconds, unless a debugger has stopped it.
constexpr Duration kChildTimeout = std::chrono::seconds(5);

// True if every writer closes the pipe in time, and none has written to it.
bool ClosesUnwritten(int reader) {
  const Deadline deadline = Deadline::After(kChildTimeout);
  pollfd watched = {.fd = reader, .events = POLLIN};
  while (poll(&watched, 1, 100) <= 0) {
    if (deadline.Expired()) return false;
  }
  char byte = 0;
  return read(reader, &byte, 1) == 0;
}

}  // namespace

void BlockTable::BeforeFork() {
  mutex_.lock();
  if (held_.empty()) return;
  for (const auto& [data, entry] : held_) entry->passed_on = true;
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
  fork_reader_ = UniqueFd(ends[0]);
  fork_writer_ = UniqueFd(ends[1]);
}

void BlockTable::AfterForkInParent() {
  const int fork_errno = errno;
  fork_writer_ = {};
  if (!fork_reader_.valid() || !ClosesUnwritten(fork_reader_.get())) {
    for (const auto& [data, entry] : held_) entry->kept_for_good = true;
  }
  fork_reader_ = {};
  errno = fork_errno;
  mutex_.unlock();
}

void BlockTable::AfterForkInChild() {
  tending_ = false;
  imported_bytes_ = exports_ = imports_ = 0;
  draining_.clear();
  kept_.clear();
  handoffs_ = {};
  for (auto& [memory, heap] : heaps_) {
    for (const std::shared_ptr<Segment>& segment : heap.Abandon()) attachments_.Add(segment);
  }
  attachments_.Inherit();
  // The threads that were dropping these do not exist here.
  std::erase_if(held_, [](const auto& item) {
    if (!item.second->self.expired()) return false;
    item.second->segment.reset();
    return true;
  });

  bool all_recorded = true;
  for (const auto& [data, entry] : held_) {
    entry->record.reset();
    if (entry->gpu == kNoGpu) {  // A child can't use device memory, and must not pin it.
      const absl::StatusOr<uint32_t> record = entry->segment->ledger().Hold(entry->extent());
      all_recorded &= record.ok();
      if (record.ok()) entry->record = *record;
    }
    entry->imported = true;
    entry->passed_on = false;
    entry->kept_for_good = false;
    entry->streams.clear();
    imported_bytes_ += entry->size;
  }
  if (!all_recorded) {
    [[maybe_unused]] const ssize_t written = write(fork_writer_.get(), "!", 1);
  }
  fork_writer_ = {};
  fork_reader_ = {};
  attachments_.Clear();
  mutex_.unlock();
}

}  // namespace shoal::allocator
