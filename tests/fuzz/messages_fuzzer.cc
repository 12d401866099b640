// libFuzzer target for what joining ranks tell each other: the parsers alone, and then a whole
// join against a peer that knows the protocol, and says in each round what the input says.

#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>

#include "absl/strings/match.h"
#include "collectives/group/group_segment.h"
#include "rendezvous/machines.h"
#include "rendezvous/messages.h"
#include "rendezvous/rendezvous.h"
#include "rendezvous/store.h"

namespace shoal {
namespace {

using rendezvous::Board;
using rendezvous::Entry;
using rendezvous::Identity;
using rendezvous::Welcome;

void Require(bool condition) {
  if (!condition) std::abort();
}

void CheckParsers(absl::string_view bytes) {
  if (const auto entry = Entry::Parse(bytes)) Require(entry->Serialize() == bytes);
  if (const auto board = Board::Parse(bytes)) Require(board->Serialize() == bytes);
  if (const auto welcome = Welcome::Parse(bytes)) Require(welcome->Serialize() == bytes);
  const Identity identity = Identity::Parse(bytes);
  Require(identity.address == ipc::Address() || identity.Serialize() == bytes);
}

// Plays rank 1, which repeats rank 0's entry with some of it changed. Its address stays rank 0's,
// so that the input can't name a socket.
class DamagingPeer final : public Store {
 public:
  explicit DamagingPeer(absl::string_view script) : script_(script) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    if (key != "shoal/rank/0") return absl::OkStatus();
    own_ = value;
    Entry entry = Entry::Parse(value).value_or(Entry());
    if (entry.round > 0) Damage(entry.payload);
    peers_ = entry.Serialize();
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<std::string>> Find(const std::string& key) override {
    if (absl::StartsWith(key, "shoal/letter/")) return std::nullopt;
    return key == "shoal/rank/0" ? own_ : peers_;
  }

 private:
  uint8_t Take() {
    if (script_.empty()) return 0;
    const auto byte = static_cast<uint8_t>(script_.front());
    script_.remove_prefix(1);
    return byte;
  }

  void Damage(std::string& payload) {
    if (const uint8_t size = Take(); size % 4 == 1) payload.resize(size);
    for (int changes = Take() % 8; changes > 0 && !payload.empty(); --changes) {
      const size_t at = Take() % payload.size();
      payload[at] = static_cast<char>(Take());
    }
  }

  absl::string_view script_;
  std::string own_;
  std::string peers_;
};

// The join may fail, but only by saying that the peer's message is damaged.
void CheckJoin(absl::string_view script) {
  DamagingPeer store(script);
  const auto rendezvous = Rendezvous::Join(store, 0, RankNames(2), "", kForever).value();
  const auto machines = FindMachines(*rendezvous);
  if (!machines.ok()) return Require(absl::IsDataLoss(machines.status()));
  Require(machines->front().ranks.front() == 0);
  const absl::Status status =
      shm::GroupSegment::Create(*rendezvous, machines->front().ranks).status();
  Require(status.ok() || absl::StrContains(status.message(), "rank 1 wrote a damaged message"));
}

}  // namespace
}  // namespace shoal

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::string_view bytes(reinterpret_cast<const char*>(data), size);
  shoal::CheckParsers(bytes);
  shoal::CheckJoin(bytes);
  return 0;
}
