// What joining ranks write to the store. The layouts of Entry and Board, and the first field of
// Identity, must never change: they are how different versions of Shoal recognise each other.

#ifndef SHOAL_RENDEZVOUS_MESSAGES_H_
#define SHOAL_RENDEZVOUS_MESSAGES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "base/token.h"
#include "ipc/endpoint.h"

namespace shoal::rendezvous {

// One rank's latest word.
struct Entry {
  static std::optional<Entry> Parse(absl::string_view bytes);
  std::string Serialize() const;
  bool operator==(const Entry&) const = default;

  Token nonce;  // Drawn afresh by the rank for this join.
  Token echo;   // Rank 0's nonce, once seen: the proof that this entry is not a leftover.
  uint32_t round = 0;
  std::string payload;
};

// Every rank's entry, as rank 0 last saw it.
struct Board {
  static std::optional<Board> Parse(absl::string_view bytes);
  std::string Serialize() const;

  std::vector<Entry> entries;  // Never empty.
};

// The payload of round 0.
struct Identity {
  // Takes what it can: another version's identity may hold nothing familiar after its terms.
  static Identity Parse(absl::string_view bytes);
  std::string Serialize() const;

  std::string terms;  // What all ranks must agree on, in words.
  ipc::Address address;
};

// Rank 0's answer to a rank's first entry.
struct Welcome {
  static std::optional<Welcome> Parse(absl::string_view bytes);
  std::string Serialize() const;

  Token nonce;           // Of the entry that it answers.
  Token run;             // Rank 0's nonce.
  std::string identity;  // Rank 0's.
  uint8_t nearby = 0;    // Whether rank 0 reached that rank's endpoint.
};

}  // namespace shoal::rendezvous

#endif  // SHOAL_RENDEZVOUS_MESSAGES_H_
