#include "rendezvous/rendezvous.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/interrupt.h"
#include "base/status.h"
#include "base/version.h"
#include "base/wire.h"

namespace shoal {
namespace {

using rendezvous::Board;
using rendezvous::Entry;
using rendezvous::Identity;

constexpr Duration kFirstPollGap = std::chrono::microseconds(100);
// Keeps a rank that waits minutes for a slow peer from loading the store or a core.
constexpr Duration kLongestPollGap = std::chrono::milliseconds(25);

// How long a rank that has found a disagreement stays to tell ranks that are still starting up.
// Once it has gone, they can't tell what it wrote from a leftover.
constexpr Duration kLinger = std::chrono::seconds(2);

constexpr const char* kBoardKey = "shoal/board";
std::string EntryKey(int rank) { return absl::StrCat("shoal/rank/", rank); }
std::string LetterKey(const Token& nonce) { return "shoal/letter/" + nonce.ToHex(); }
std::string GoneKey(const Token& nonce) { return "shoal/gone/" + nonce.ToHex(); }

std::string OwnNeighbourhood() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network = {};
  if (boot.empty() || stat("/proc/thread-self/ns/net", &network) != 0) return "";
  return absl::StrCat(boot, "/", network.st_ino);
}

}  // namespace

Rendezvous::Rendezvous(Store& store, int rank, RankNames names, Duration timeout)
    : store_(store),
      rank_(rank),
      names_(std::move(names)),
      timeout_(timeout),
      own_{.nonce = Token::Random()},
      board_{std::vector<Entry>(size())},
      identities_(size()) {
  if (rank == 0) own_.echo = own_.nonce;
}

absl::StatusOr<std::unique_ptr<Rendezvous>> Rendezvous::Join(Store& store, int rank,
                                                             RankNames names,
                                                             const std::string& settings,
                                                             Duration timeout) {
  std::unique_ptr<Rendezvous> self(new Rendezvous(store, rank, std::move(names), timeout));
  // A rank without an endpoint still meets its peers, so that they can hear why it fails.
  const absl::StatusOr<ipc::Address> address = ipc::OwnAddress();
  self->identities_[rank] = {.terms = absl::StrCat("world size ", self->size(), ", Shoal version ",
                                                   kVersion, " (protocol ", kProtocolVersion, ")",
                                                   settings.empty() ? "" : ", ", settings),
                             .address = address.value_or(ipc::Address()),
                             .neighbourhood = address.ok() ? OwnNeighbourhood() : ""};
  self->own_.payload = self->identities_[rank].Serialize();
  SHOAL_RETURN_IF_ERROR(self->CompleteRound());
  if (!address.ok()) return self->AllGather(address.status()).status();
  return self;
}

absl::StatusOr<std::vector<std::string>> Rendezvous::AllGather(absl::StatusOr<std::string> value) {
  if (!value.ok()) {
    // A peer that has given up already is the likelier cause.
    const absl::Status letter = ReadLetter();
    return GiveUp(told_by_peer_ ? letter : Annotate(names_[rank_], value.status()));
  }
  ++own_.round;
  own_.payload = *std::move(value);
  SHOAL_RETURN_IF_ERROR(CompleteRound());
  std::vector<std::string> values;
  values.reserve(size());
  for (const Entry& entry : board_.entries) values.push_back(entry.payload);
  return values;
}

absl::Status Rendezvous::CompleteRound() {
  const absl::Status status = PollUntilComplete();
  return status.ok() ? status : GiveUp(status);
}

absl::Status Rendezvous::PollUntilComplete() {
  const Deadline deadline = Deadline::After(timeout_);
  SHOAL_RETURN_IF_ERROR(PublishEntry());
  for (Duration gap = kFirstPollGap;; gap = std::min(gap + gap / 4, kLongestPollGap)) {
    // Looked for before the poll, which then finds whatever that rank wrote before it went.
    const std::optional<int> dead = gap >= kWatchInterval ? FindDeadRank() : std::nullopt;
    if (absl::Status status = Poll(); !status.ok()) {
      // A store that fails has often died with its host.
      const std::optional<int> host = absl::IsUnavailable(status) ? FindDeadRank() : std::nullopt;
      return host ? Annotate(names_[*host] + " died while the group was forming", status) : status;
    }
    const std::vector<int> missing = Missing();
    if (missing.empty()) return absl::OkStatus();
    if (dead) return absl::UnavailableError(names_[*dead] + " died while the group was forming");
    if (deadline.Expired()) {
      return absl::DeadlineExceededError(absl::StrCat(
          "timed out (the timeout is ", FormatDuration(timeout_), ") waiting for ",
          names_.List(missing), " to join. Check that every rank starts, with the same store"));
    }
    SHOAL_RETURN_IF_ERROR(Annotate(names_[rank_], CheckInterrupt()));
    std::this_thread::sleep_for(gap);
  }
}

absl::Status Rendezvous::Poll() {
  SHOAL_RETURN_IF_ERROR(ReadLetter());
  if (own_.round == 0) {
    // Leftovers were written before this rank's entry, so what replaces it is a live rival.
    SHOAL_ASSIGN_OR_RETURN(const std::optional<Entry> stored, FindEntry(rank_));
    if (stored && stored->nonce != own_.nonce) {
      return absl::FailedPreconditionError(
          absl::StrCat("two processes both claim ", names_[rank_],
                       ". Give each process its own rank, and each job its own store"));
    }
  }
  SHOAL_RETURN_IF_ERROR(rank_ == 0 ? CollectEntries() : ReadBoard());
  return own_.round == 0 ? CheckTerms() : absl::OkStatus();
}

absl::Status Rendezvous::CollectEntries() {
  bool changed = false;
  for (const int rank : Missing()) {
    SHOAL_ASSIGN_OR_RETURN(const std::optional<Entry> entry, FindEntry(rank));
    Entry& known = board_.entries[rank];
    if (!entry || *entry == known || (Confirmed(rank) && entry->nonce != known.nonce)) continue;
    known = *entry;
    changed = true;
  }
  // After round 0, a slow rank may still need the last board until it has written its next entry.
  if (!changed || (own_.round > 0 && !Missing().empty())) return absl::OkStatus();
  return store_.Set(kBoardKey, board_.Serialize());
}

absl::Status Rendezvous::ReadBoard() {
  SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> bytes, store_.Find(kBoardKey));
  std::optional<Board> board = Board::Parse(bytes.value_or(""));
  if (!board || std::ssize(board->entries) <= rank_ || board->entries[rank_].nonce != own_.nonce) {
    return absl::OkStatus();
  }
  board_ = *std::move(board);
  board_.entries.resize(size());  // If the sizes differ, CheckTerms says so.
  if (own_.round > 0 || own_.echo == board_.entries[0].nonce) return absl::OkStatus();
  own_.echo = board_.entries[0].nonce;
  return PublishEntry();
}

absl::Status Rendezvous::CheckTerms() {
  const std::string terms = identities_[rank_].terms;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == rank_ || !Confirmed(rank)) continue;
    identities_[rank] = Identity::Parse(board_.entries[rank].payload);
    if (identities_[rank].terms == terms) continue;
    return absl::FailedPreconditionError(absl::StrCat("the ranks disagree:\n  ", names_[rank], ": ",
                                                      identities_[rank].terms, "\n  ",
                                                      names_[rank_], ": ", terms));
  }
  return absl::OkStatus();
}

absl::Status Rendezvous::ReadLetter() {
  SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> letter,
                         store_.Find(LetterKey(own_.nonce)));
  if (!letter) return absl::OkStatus();
  told_by_peer_ = true;
  return absl::AbortedError(*letter);
}

absl::StatusOr<std::optional<Entry>> Rendezvous::FindEntry(int rank) {
  SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> bytes, store_.Find(EntryKey(rank)));
  return Entry::Parse(bytes.value_or(""));
}

absl::Status Rendezvous::PublishEntry() { return store_.Set(EntryKey(rank_), own_.Serialize()); }

bool Rendezvous::Confirmed(int rank) const {
  return run() != Token() && board_.entries[rank].echo == run();
}

std::vector<int> Rendezvous::Missing() const {
  if (run() == Token()) return {0};  // Without rank 0, nothing is known of the others.
  std::vector<int> missing;
  for (int rank = 0; rank < size(); ++rank) {
    if (!Confirmed(rank) || board_.entries[rank].round != own_.round) missing.push_back(rank);
  }
  return missing;
}

bool Rendezvous::KnownDead(int rank) const {
  const std::string& here = identities_[rank_].neighbourhood;
  return !here.empty() && identities_[rank].neighbourhood == here &&
         absl::IsNotFound(ipc::Probe(address(rank)));
}

std::optional<int> Rendezvous::FindDeadRank() const {
  // Rank 0 watches the others, and they watch it.
  for (int rank = 0; rank < (rank_ == 0 ? size() : 1); ++rank) {
    if (rank != rank_ && KnownDead(rank)) return rank;
  }
  return std::nullopt;
}

absl::Status Rendezvous::GiveUp(const absl::Status& failure) {
  if (!store_.Set(GoneKey(own_.nonce), "1").ok()) return failure;
  const Deadline linger =
      Deadline::After(absl::IsFailedPrecondition(failure) ? kLinger : Duration());
  std::vector<std::vector<Token>> addressed(size());
  while (!told_by_peer_ && !SendLetters(failure, addressed).value_or(true) && !linger.Expired()) {
    std::this_thread::sleep_for(kWatchInterval);
  }
  if (rank_ == 0) OutstayPeers();
  return failure;
}

// The store may end with rank 0, and peers that have not read their letters would then blame it.
void Rendezvous::OutstayPeers() {
  const Deadline linger = Deadline::After(kLinger);
  for (int rank = 1; rank < size(); ++rank) {
    const std::string key = GoneKey(board_.entries[rank].nonce);
    while (Confirmed(rank) && !store_.Find(key).value_or("").has_value() && !KnownDead(rank) &&
           !linger.Expired()) {
      std::this_thread::sleep_for(kWatchInterval);
    }
  }
}

// True once every rank has given up. A rank that has is written to no more, so that its next
// attempt to join is left in peace.
absl::StatusOr<bool> Rendezvous::SendLetters(const absl::Status& failure,
                                             std::vector<std::vector<Token>>& addressed) {
  bool all_gone = true;
  for (int rank = 0; rank < size(); ++rank) {
    SHOAL_ASSIGN_OR_RETURN(const std::optional<Entry> entry, FindEntry(rank));
    bool gone = false;
    for (const Token& nonce : addressed[rank]) {
      SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> mark, store_.Find(GoneKey(nonce)));
      gone |= mark.has_value();
    }
    all_gone &= gone;
    if (gone || !entry || std::ranges::count(addressed[rank], entry->nonce) > 0) continue;
    // An entry that had given up before this rank knew of it is a leftover, not a peer.
    SHOAL_ASSIGN_OR_RETURN(const auto mark, store_.Find(GoneKey(entry->nonce)));
    const bool known = entry->nonce == own_.nonce || (run() != Token() && entry->echo == run());
    if (mark && !known) continue;
    addressed[rank].push_back(entry->nonce);
    SHOAL_RETURN_IF_ERROR(store_.Set(LetterKey(entry->nonce), std::string(failure.message())));
  }
  return all_gone;
}

}  // namespace shoal
