#include "allocator/attachments.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace shoal::allocator {
namespace {

// Enough to start a process, which inherits them and then opens a few of its own.
constexpr size_t kReservedDescriptors = 32;

size_t DescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

// Leaves three quarters of the descriptors to the program.
size_t IdleLimit() { return std::min<size_t>(DescriptorLimit() / 4, 1024); }

// Counts from the top, where the free ones usually are, and opens none.
bool HasReserve(size_t limit) {
  size_t unused = 0;
  for (size_t fd = limit; fd > 0 && unused < kReservedDescriptors; --fd) {
    if (fcntl(static_cast<int>(fd - 1), F_GETFD) < 0) ++unused;
  }
  return unused == kReservedDescriptors;
}

}  // namespace

std::shared_ptr<Segment> Attachments::Find(const Token& id) {
  const auto entry = entries_.find(id);
  if (entry == entries_.end()) return nullptr;
  entry->second.found = ++clock_;
  return entry->second.segment;
}

absl::Status Attachments::CheckRoom() const {
  const size_t limit = DescriptorLimit();
  if (entries_.size() < limit / 2 || HasReserve(limit)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "too many open files: this process holds memory in ", entries_.size(),
      " segments of other processes, at one descriptor each, and may have ", limit,
      " descriptors. Keep copies of what it receives, or raise the limit with `ulimit -n`"));
}

void Attachments::Add(const std::shared_ptr<Segment>& segment) {
  entries_.try_emplace(segment->id(), Entry{segment, ++clock_});
}

void Attachments::Prune(bool spare_recent) {
  const uint64_t recent = spare_recent ? std::exchange(pruned_, clock_) : clock_;
  std::vector<std::pair<uint64_t, Token>> kept;
  std::erase_if(entries_, [&](const auto& item) {
    const auto& [id, entry] = item;
    if (entry.found > recent || !entry.Idle()) return false;
    if (entry.segment->Abandoned()) return true;
    kept.emplace_back(entry.found, id);
    return false;
  });
  if (kept.empty()) return;
  std::ranges::sort(kept);
  kept.resize(kept.size() - std::min(kept.size(), IdleLimit()));
  for (const auto& [found, id] : kept) entries_.erase(id);
}

void Attachments::Clear() {
  std::erase_if(entries_, [](const auto& item) { return item.second.Idle(); });
}

bool Attachments::HasOpenTickets() const {
  return std::ranges::any_of(
      entries_, [](const auto& item) { return item.second.segment->ledger().HasOpenClaims(); });
}

void Attachments::Inherit() {
  for (const auto& [id, entry] : entries_) entry.segment->Inherit();
}

}  // namespace shoal::allocator
