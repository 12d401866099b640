#include "rendezvous/store_format.h"

#include <array>
#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace shoal::store_format {
namespace {

// Numbers are stored as they lie in memory.
static_assert(std::endian::native == std::endian::little);

// No text file begins with the first byte, so none is mistaken for an unfinished header.
constexpr std::string_view kPreamble("\x89SHOALFS\1\0\0\0", 12);
constexpr size_t kMagicBytes = 8;
constexpr size_t kChecksumBytes = 4;
constexpr size_t kSlotBytes = kChecksumBytes + sizeof(Commit);
constexpr uint64_t kMaxFileBytes = uint64_t{1} << 62;
static_assert(sizeof(Commit) == 48 && kHeaderBytes == kPreamble.size() + 2 * kSlotBytes);

struct RecordHead {
  Change change;
  uint32_t key_bytes;
  uint32_t value_bytes;
};

constexpr size_t kRecordOverhead = kChecksumBytes + sizeof(RecordHead);
static_assert(kRecordOverhead == 16);

// CRC-32, as in zlib.
uint32_t Checksum(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xedb88320);
      table[byte] = crc;
    }
    return table;
  }();
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = (crc >> 8) ^ kTable[static_cast<uint8_t>(crc ^ byte)];
  return ~crc;
}

template <typename T>
T ReadAt(std::string_view bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

// A checksum, then what it covers: `head`, `key` and `value`.
template <typename Head>
std::string Seal(const Head& head, std::string_view key = "", std::string_view value = "") {
  std::string sealed(kChecksumBytes, '\0');
  sealed.append(reinterpret_cast<const char*>(&head), sizeof head).append(key).append(value);
  const uint32_t checksum = Checksum(std::string_view(sealed).substr(kChecksumBytes));
  std::memcpy(sealed.data(), &checksum, sizeof checksum);
  return sealed;
}

bool IsIntact(std::string_view sealed) {
  return ReadAt<uint32_t>(sealed, 0) == Checksum(sealed.substr(kChecksumBytes));
}

}  // namespace

absl::Status CheckPreamble(std::string_view head) {
  if (kPreamble.starts_with(head.substr(0, kPreamble.size()))) return absl::OkStatus();
  if (head.size() >= kPreamble.size() && head.starts_with(kPreamble.substr(0, kMagicBytes))) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the file is in version ", ReadAt<uint32_t>(head, kMagicBytes),
        " of the format, and this Shoal reads version 1. Use one release of Shoal on every rank"));
  }
  return absl::FailedPreconditionError(
      "the file is in another format. Remove it, or choose another path");
}

std::string EncodeHeader(const Commit& first) {
  std::string header(kPreamble);
  header.resize(kHeaderBytes);
  return header.replace(SlotOffset(first), kSlotBytes, EncodeSlot(first));
}

std::string EncodeSlot(const Commit& commit) { return Seal(commit); }

uint64_t SlotOffset(const Commit& commit) {
  return kPreamble.size() + commit.sequence % 2 * kSlotBytes;
}

std::optional<Commit> DecodeHeader(std::string_view header) {
  if (header.size() < kHeaderBytes || !header.starts_with(kPreamble)) return std::nullopt;
  std::optional<Commit> latest;
  for (size_t offset = kPreamble.size(); offset < kHeaderBytes; offset += kSlotBytes) {
    const auto commit = ReadAt<Commit>(header, offset + kChecksumBytes);
    if (!IsIntact(header.substr(offset, kSlotBytes)) || SlotOffset(commit) != offset) continue;
    if (commit.begin < kHeaderBytes || commit.end < commit.begin) continue;
    if (commit.end > kMaxFileBytes) continue;
    if (!latest || static_cast<int64_t>(commit.sequence - latest->sequence) > 0) latest = commit;
  }
  return latest;
}

std::string EncodeRecord(Change change, std::string_view key, std::string_view value) {
  return Seal(
      RecordHead{change, static_cast<uint32_t>(key.size()), static_cast<uint32_t>(value.size())},
      key, value);
}

size_t Table::Replay(std::string_view log) {
  size_t used = 0;
  while (log.size() - used >= kRecordOverhead) {
    const auto head = ReadAt<RecordHead>(log, used + kChecksumBytes);
    const size_t size = kRecordOverhead + head.key_bytes + head.value_bytes;
    const std::string_view record = log.substr(used, size);
    if (record.size() < size || !IsIntact(record)) break;
    const std::string key(record.substr(kRecordOverhead, head.key_bytes));
    if (!Apply(head.change, key, record.substr(kRecordOverhead + head.key_bytes))) break;
    used += size;
  }
  return used;
}

bool Table::Apply(Change change, const std::string& key, std::string_view value) {
  if (change < Change::kSet || change > Change::kDelete) return false;
  const auto [entry, added] = entries_.try_emplace(key);
  std::string& stored = entry->second;
  if (!added) snapshot_bytes_ -= kRecordOverhead + key.size() + stored.size();
  if (change == Change::kDelete) {
    entries_.erase(entry);
    return true;
  }
  if (change == Change::kSet) stored = std::string();
  stored.append(value);
  snapshot_bytes_ += kRecordOverhead + key.size() + stored.size();
  return true;
}

std::string Table::Snapshot() const {
  std::string log;
  log.reserve(snapshot_bytes_);
  for (const auto& [key, value] : entries_) log += EncodeRecord(Change::kSet, key, value);
  return log;
}

const std::string* Table::Find(const std::string& key) const {
  const auto entry = entries_.find(key);
  return entry == entries_.end() ? nullptr : &entry->second;
}

}  // namespace shoal::store_format
