#include "rendezvous/messages.h"

#include <utility>

#include "base/wire.h"

namespace shoal::rendezvous {

std::optional<Entry> Entry::Parse(absl::string_view bytes) {
  Entry entry;
  if (!Decode(bytes, entry.nonce, entry.echo, entry.round, entry.payload)) return std::nullopt;
  return entry;
}

std::string Entry::Serialize() const { return Encode(nonce, echo, round, payload); }

std::optional<Board> Board::Parse(absl::string_view bytes) {
  Board board;
  do {
    std::string entry_bytes;
    if (!DecodePrefix(bytes, entry_bytes)) return std::nullopt;
    std::optional<Entry> entry = Entry::Parse(entry_bytes);
    if (!entry) return std::nullopt;
    board.entries.push_back(*std::move(entry));
  } while (!bytes.empty());
  return board;
}

std::string Board::Serialize() const {
  std::string bytes;
  for (const Entry& entry : entries) bytes += Encode(entry.Serialize());
  return bytes;
}

Identity Identity::Parse(absl::string_view bytes) {
  Identity identity;
  if (!Decode(bytes, identity.terms, identity.address)) identity.address = {};
  return identity;
}

std::string Identity::Serialize() const { return Encode(terms, address); }

std::optional<Welcome> Welcome::Parse(absl::string_view bytes) {
  Welcome welcome;
  if (!Decode(bytes, welcome.nonce, welcome.run, welcome.identity, welcome.nearby)) {
    return std::nullopt;
  }
  return welcome;
}

std::string Welcome::Serialize() const { return Encode(nonce, run, identity, nearby); }

}  // namespace shoal::rendezvous
