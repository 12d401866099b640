#include "rendezvous/rendezvous.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/interrupt.h"
#include "base/poll.h"
#include "base/status.h"
#include "base/version.h"
#include "base/wire.h"

namespace shoal {
namespace {

using rendezvous::Board;
using rendezvous::Entry;
using rendezvous::Identity;
using rendezvous::Welcome;

// Keeps ranks that wait minutes for a slow peer from loading the store or the cores. From 25 to 250
// ranks, the whole group polls 1,000 times a second.
Duration LongestPollGap(int size) { return std::chrono::milliseconds(std::clamp(size, 25, 250)); }

// How long the store has to answer, however little is left of the round's timeout.
constexpr Duration kLeastStoreTimeout = std::chrono::seconds(2);

// How long a rank that has found a disagreement stays to tell ranks that are still starting up.
// Once it has gone, they can't tell what it wrote from a leftover.
constexpr Duration kLinger = std::chrono::seconds(2);

constexpr const char* kBoardKey = "shoal/board";
constexpr const char* kRoundKey = "shoal/round";  // The run and round of the last complete board.
std::string WelcomeKey(int rank) { return absl::StrCat("shoal/welcome/", rank); }
std::string EntryKey(int rank) { return absl::StrCat("shoal/rank/", rank); }
std::string LetterKey(const Token& nonce) { return "shoal/letter/" + nonce.ToHex(); }
// The Failure behind a letter, which is plain text so that a rank of any version can show it.
std::string DetailsKey(const Token& nonce) { return "shoal/details/" + nonce.ToHex(); }
std::string GoneKey(const Token& nonce) { return "shoal/gone/" + nonce.ToHex(); }

}  // namespace

absl::Status DiedWhileFormingError(const RankNames& names, int rank) {
  return Failure{.kind = Failure::Kind::kDied,
                 .ranks = names.Global({rank}),
                 .text = names[rank] + " died while the group was forming"}
      .ToStatus();
}

Rendezvous::Rendezvous(Store& store, int rank, RankNames names, Duration timeout)
    : store_(store),
      rank_(rank),
      names_(std::move(names)),
      timeout_(timeout),
      own_{.nonce = Token::Random()},
      board_{std::vector<Entry>(size())},
      identities_(size()),
      nearby_(size()) {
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
                             .address = address.value_or(ipc::Address())};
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
  deadline_ = Deadline::After(timeout_);
  SHOAL_RETURN_IF_ERROR(PublishEntry());
  const Deadline long_wait = Deadline::After(4 * kWatchInterval);
  bool interrupted = true;  // Unless an error is the poll's own.
  const auto poll = [&]() -> absl::StatusOr<bool> {
    const bool thorough = long_wait.Expired();
    // Looked for before the poll, which then finds whatever that rank wrote before it went.
    std::optional<int> dead = thorough ? FindDeadRank() : std::nullopt;
    absl::StatusOr<bool> complete = Poll(thorough);
    // A store that fails has often died with its host.
    if (!complete.ok())
      dead = absl::IsUnavailable(complete.status()) ? FindDeadRank() : std::nullopt;
    interrupted = complete.ok() && !dead;
    if (!dead || complete.value_or(false)) return complete;
    Failure death = *Failure::Of(DiedWhileFormingError(names_, *dead));
    if (!complete.ok()) absl::StrAppend(&death.text, ": ", complete.status().message());
    return death.ToStatus();
  };
  const absl::StatusOr<bool> complete = PollUntil(deadline_, poll, LongestPollGap(size()));
  if (complete.ok()) return *complete ? absl::OkStatus() : TimeoutError();
  if (!interrupted) return complete.status();
  return Failure{.kind = Failure::Kind::kInterrupted,
                 .ranks = names_.Global({rank_}),
                 .text = names_[rank_] + ": interrupted"}
      .ToStatus();
}

absl::StatusOr<bool> Rendezvous::Poll(bool thorough) {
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
  if (rank_ == 0) return CollectEntries();
  if (run() != Token()) {
    // Rank 0 may have been restarted, and have sent another.
    if (own_.round == 0 && thorough) SHOAL_RETURN_IF_ERROR(ReadWelcome());
    return ReadBoard();
  }
  SHOAL_RETURN_IF_ERROR(ReadWelcome());
  if (run() == Token() && thorough) SHOAL_RETURN_IF_ERROR(EchoOtherVersion());
  return false;
}

absl::StatusOr<bool> Rendezvous::CollectEntries() {
  board_.entries[0] = own_;
  bool other_terms = false;
  for (int rank = 1; rank < size(); ++rank) {
    Entry& known = board_.entries[rank];
    if (Current(known)) continue;
    SHOAL_ASSIGN_OR_RETURN(const std::optional<Entry> entry, FindEntry(rank));
    if (!entry || *entry == known || (Confirmed(known) && entry->nonce != known.nonce)) continue;
    const bool first_seen = entry->nonce != known.nonce;
    known = *entry;
    if (own_.round > 0) continue;
    identities_[rank] = Identity::Parse(known.payload);
    other_terms |= identities_[rank].terms != identities_[0].terms;
    if (first_seen) SHOAL_RETURN_IF_ERROR(SendWelcome(rank, known));
    if (Confirmed(known)) SHOAL_RETURN_IF_ERROR(CheckTerms(rank));
  }
  const bool complete =
      std::ranges::all_of(board_.entries, [this](const Entry& entry) { return Current(entry); });
  // A rank of Shoal 0.1.0 knows no welcome, and learns of a disagreement from the board.
  if (complete || other_terms) SHOAL_RETURN_IF_ERROR(Set(kBoardKey, board_.Serialize()));
  if (complete) SHOAL_RETURN_IF_ERROR(Set(kRoundKey, Encode(run(), own_.round)));
  return complete;
}

absl::StatusOr<bool> Rendezvous::ReadBoard() {
  SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> round, Find(kRoundKey));
  if (round != Encode(run(), own_.round)) return false;
  SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> bytes, Find(kBoardKey));
  std::optional<Board> board = Board::Parse(bytes.value_or(""));
  if (!board || std::ssize(board->entries) != size() || board->entries[rank_] != own_ ||
      !std::ranges::all_of(board->entries, [this](const Entry& entry) { return Current(entry); })) {
    return false;
  }
  board_ = *std::move(board);
  for (int rank = 0; own_.round == 0 && rank < size(); ++rank) {
    identities_[rank] = Identity::Parse(board_.entries[rank].payload);
  }
  return true;
}

// A rank that is out of reach later has died only if it is in reach now. Nothing else proves that
// two ranks are on one machine: clones of a virtual machine have even the same boot id.
absl::Status Rendezvous::SendWelcome(int rank, const Entry& entry) {
  const absl::Status reached = ipc::Probe(address(rank));
  nearby_[rank] = reached.ok() || absl::IsPermissionDenied(reached);
  const Welcome welcome = {entry.nonce, run(), own_.payload,
                           nearby_[rank] && address(0) != ipc::Address()};
  return Set(WelcomeKey(rank), welcome.Serialize());
}

absl::Status Rendezvous::ReadWelcome() {
  SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> bytes, Find(WelcomeKey(rank_)));
  const std::optional<Welcome> welcome = Welcome::Parse(bytes.value_or(""));
  if (!welcome || welcome->nonce != own_.nonce || welcome->run == run()) return absl::OkStatus();
  own_.echo = welcome->run;
  identities_[0] = Identity::Parse(welcome->identity);
  nearby_[0] = welcome->nearby != 0;
  SHOAL_RETURN_IF_ERROR(PublishEntry());
  return CheckTerms(0);
}

// A rank 0 of another version may send no welcome. Given an echo, it finds the disagreement and
// writes to every rank. If its entry is only a leftover, nothing reads the echo.
absl::Status Rendezvous::EchoOtherVersion() {
  SHOAL_ASSIGN_OR_RETURN(const std::optional<Entry> first, FindEntry(0));
  if (!first || first->round > 0 || first->nonce == other_version_ ||
      Identity::Parse(first->payload).terms == identities_[rank_].terms) {
    return absl::OkStatus();
  }
  Entry echoing = own_;
  echoing.echo = other_version_ = first->nonce;
  return Set(EntryKey(rank_), echoing.Serialize());
}

absl::Status Rendezvous::CheckTerms(int rank) {
  if (identities_[rank].terms == identities_[rank_].terms) return absl::OkStatus();
  return Disagreement(names_, "",
                      {{rank, identities_[rank].terms}, {rank_, identities_[rank_].terms}})
      .ToStatus();
}

absl::Status Rendezvous::ReadLetter() {
  SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> letter, Find(LetterKey(own_.nonce)));
  if (!letter) return absl::OkStatus();
  told_by_peer_ = true;
  const auto details = Find(DetailsKey(own_.nonce)).value_or(std::nullopt);
  const std::optional<Failure> failure =
      details ? Failure::Of(DecodeError(*details)) : std::nullopt;
  return failure ? failure->ToStatus(absl::StatusCode::kAborted) : absl::AbortedError(*letter);
}

absl::StatusOr<std::optional<Entry>> Rendezvous::FindEntry(int rank) {
  SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> bytes, Find(EntryKey(rank)));
  return Entry::Parse(bytes.value_or(""));
}

absl::Status Rendezvous::PublishEntry() { return Set(EntryKey(rank_), own_.Serialize()); }

absl::Status Rendezvous::Set(const std::string& key, const std::string& value) {
  return store_.SetWithin(key, value, std::max(deadline_.Remaining(), kLeastStoreTimeout));
}

absl::StatusOr<std::optional<std::string>> Rendezvous::Find(const std::string& key) {
  return store_.FindWithin(key, std::max(deadline_.Remaining(), kLeastStoreTimeout));
}

bool Rendezvous::Confirmed(const Entry& entry) const {
  return run() != Token() && entry.echo == run();
}

bool Rendezvous::Current(const Entry& entry) const {
  return Confirmed(entry) && entry.round == own_.round;
}

absl::Status Rendezvous::TimeoutError() {
  std::vector<int> missing;
  // Without rank 0, nothing is known of the others.
  for (int rank = 1; run() != Token() && rank < size(); ++rank) {
    std::optional<Entry> entry = board_.entries[rank];
    if (rank_ != 0) {
      SHOAL_ASSIGN_OR_RETURN(entry, FindEntry(rank));
    }
    if (!entry || !Current(*entry)) missing.push_back(rank);
  }
  if (missing.empty()) missing.push_back(0);
  return shoal::TimeoutError(names_, missing, timeout_, "join", "",
                             "Check that every rank starts, with the same store");
}

bool Rendezvous::KnownDead(int rank) const {
  return nearby_[rank] && (rank == 0 || Confirmed(board_.entries[rank])) &&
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
  deadline_ = Deadline::After(Duration());  // The store itself may be what does not answer.
  if (!Set(GoneKey(own_.nonce), "1").ok()) return failure;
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
    while (Confirmed(board_.entries[rank]) && !linger.Expired() &&
           !Find(key).value_or("").has_value() && !KnownDead(rank)) {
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
      SHOAL_ASSIGN_OR_RETURN(const std::optional<std::string> mark, Find(GoneKey(nonce)));
      gone |= mark.has_value();
    }
    all_gone &= gone;
    if (gone || !entry || std::ranges::count(addressed[rank], entry->nonce) > 0) continue;
    // An entry that had given up before this rank knew of it is a leftover, not a peer.
    SHOAL_ASSIGN_OR_RETURN(const auto mark, Find(GoneKey(entry->nonce)));
    const bool known = entry->nonce == own_.nonce || Confirmed(*entry);
    if (mark && !known) continue;
    addressed[rank].push_back(entry->nonce);
    // Many ranks can give up at once, and one letter each is enough.
    SHOAL_ASSIGN_OR_RETURN(const auto letter, Find(LetterKey(entry->nonce)));
    if (letter) continue;
    SHOAL_RETURN_IF_ERROR(Set(DetailsKey(entry->nonce), EncodeError(failure)));
    SHOAL_RETURN_IF_ERROR(Set(LetterKey(entry->nonce), std::string(failure.message())));
  }
  return all_gone;
}

}  // namespace shoal
