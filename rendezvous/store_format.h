// The bytes of a FileStore's file, version 1, as docs/file-store.md describes them. No I/O.

#ifndef SHOAL_RENDEZVOUS_STORE_FORMAT_H_
#define SHOAL_RENDEZVOUS_STORE_FORMAT_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace shoal::store_format {

// The preamble and two slots, each with room for a commit.
inline constexpr size_t kHeaderBytes = 116;

// The state of the store. Commits go to the two slots in turn, so that a writer killed in the
// middle of one leaves the one before it whole.
struct Commit {
  uint64_t sequence = 0;
  uint64_t job = 0;               // Random. Tells this use of the file from any other.
  uint64_t begin = kHeaderBytes;  // The log is the bytes [begin, end). All others mean nothing.
  uint64_t end = kHeaderBytes;
  uint32_t epoch = 0;       // Changes whenever the log does anything but grow.
  uint32_t world_size = 0;  // Zero while unknown.
  uint32_t joined = 0;      // How many of those users have opened it.
  uint32_t parked = 0;      // 1 if the last of them closed it in good order, with more to come.
};

// OK if a file that begins with `head` is a store of this version, or the unfinished start of one.
absl::Status CheckPreamble(std::string_view head);

// The whole header of a new file.
std::string EncodeHeader(const Commit& first);

std::string EncodeSlot(const Commit& commit);
uint64_t SlotOffset(const Commit& commit);

// The later of the header's intact commits, if it has any.
std::optional<Commit> DecodeHeader(std::string_view header);

enum class Change : uint32_t { kSet = 1, kAppend = 2, kDelete = 3 };

std::string EncodeRecord(Change change, std::string_view key, std::string_view value);

// The keys and values that a log amounts to.
class Table {
 public:
  // Applies the records at the front of `log`, which may be any bytes, up to the first that is cut
  // short or damaged. Returns how many bytes they took.
  size_t Replay(std::string_view log);

  // The shortest log that gives this table, and its size.
  std::string Snapshot() const;
  size_t snapshot_bytes() const { return snapshot_bytes_; }

  // Null if the key is not set. Valid until the next Replay.
  const std::string* Find(const std::string& key) const;
  const std::map<std::string, std::string>& entries() const { return entries_; }

 private:
  bool Apply(Change change, const std::string& key, std::string_view value);

  std::map<std::string, std::string> entries_;
  size_t snapshot_bytes_ = 0;
};

}  // namespace shoal::store_format

#endif  // SHOAL_RENDEZVOUS_STORE_FORMAT_H_
