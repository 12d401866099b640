// libFuzzer target for FileStore's file. Random bytes never pass a checksum, so besides opening
// the input as it is, this opens it again with the checksums put right.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include "base/unique_fd.h"
#include "rendezvous/file_store.h"
#include "rendezvous/store_format.h"

namespace shoal {
namespace {

void Require(bool condition) {
  if (!condition) std::abort();
}

// The input as a commit, then changes of the form: kind, key size, value size, key, value.
std::string WellSealedFile(std::string_view input) {
  const auto take = [&](size_t size) {
    const std::string_view taken = input.substr(0, size);
    input.remove_prefix(taken.size());
    return taken;
  };
  const auto take_byte = [&] { return input.empty() ? 0 : static_cast<uint8_t>(take(1)[0]); };

  const int keep = take_byte();
  store_format::Commit commit;
  take(sizeof commit).copy(reinterpret_cast<char*>(&commit), sizeof commit);
  std::string log;
  while (!input.empty()) {
    const auto change = static_cast<store_format::Change>(take_byte() % 5);
    const size_t key_size = take_byte() % 4;
    const size_t value_size = take_byte();
    const std::string_view key = take(key_size);
    log += store_format::EncodeRecord(change, key, take(value_size));
  }
  if ((keep & 1) == 0) commit.begin = store_format::kHeaderBytes;
  if ((keep & 2) == 0) commit.end = store_format::kHeaderBytes + log.size();
  if ((keep & 4) == 0) commit.parked = 1;
  return store_format::EncodeHeader(commit) + log;
}

void CheckSnapshot(std::string_view log) {
  store_format::Table table;
  Require(table.Replay(log) <= log.size());
  const std::string snapshot = table.Snapshot();
  store_format::Table copy;
  Require(snapshot.size() == table.snapshot_bytes() && copy.Replay(snapshot) == snapshot.size());
  Require(copy.entries() == table.entries());
}

// Whatever a file holds, it is either refused as foreign and left alone, or becomes a working
// store.
void CheckOpen(std::string_view bytes) {
  const UniqueFd file(memfd_create("store", MFD_CLOEXEC));
  Require(write(file.get(), bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size()));
  const std::string path = "/proc/self/fd/" + std::to_string(file.get());
  const auto first = FileStore::Open(path, 0);
  Require(first.ok() == store_format::CheckPreamble(bytes).ok());
  if (!first.ok()) {
    std::string after(bytes.size() + 1, '\0');
    after.resize(pread(file.get(), after.data(), after.size(), 0));
    return Require(after == bytes);
  }
  Require((*first)->Set("fuzz", "value").ok());
  const auto second = FileStore::Open(path, 2).value();
  Require(second->Find("fuzz").value() == "value");
  Require(second->Keys().value() == (*first)->Keys().value());
}

}  // namespace
}  // namespace shoal

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::string sealed = shoal::WellSealedFile(input);
  shoal::CheckSnapshot(input);
  shoal::CheckSnapshot(std::string_view(sealed).substr(shoal::store_format::kHeaderBytes));
  shoal::CheckOpen(input);
  shoal::CheckOpen(sealed);
  return 0;
}
