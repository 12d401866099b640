#include "allocator/attachments.h"

#include <sys/resource.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace shoal::allocator {
namespace {

// Leaves three quarters of the descriptors to the program.
size_t IdleLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur / 4, 1024);
}

}  // namespace

std::shared_ptr<Segment> Attachments::Find(const Token& id) {
  const auto entry = entries_.find(id);
  if (entry == entries_.end()) return nullptr;
  entry->second.found = ++clock_;
  return entry->second.segment;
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
