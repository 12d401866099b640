#include "collectives/shm/shm_communicator.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "collectives/shm/arena.h"
#include "collectives/shm/courier.h"
#include "collectives/shm/direct_exchange.h"
#include "collectives/shm/in_place.h"
#include "collectives/shm/lockstep.h"
#include "collectives/shm/reducer.h"
#include "collectives/shm/sliced_reduction.h"
#include "collectives/signature.h"

namespace shoal {
namespace shm {
namespace {

class ShmCommunicator final : public Communicator {
 public:
  ShmCommunicator(std::unique_ptr<Arena> arena, const Tuning& tuning)
      : arena_(std::move(arena)),
        tuning_(tuning),
        lockstep_(*arena_),
        reducer_(arena_->size(), tuning_.slice_from_bytes),
        in_place_(*arena_, lockstep_, reducer_, tuning_),
        courier_(*arena_) {}

  absl::Status Start(Duration timeout) {
    if (const absl::Status status = courier_.Start(); !status.ok()) {
      return arena_->Fail(Annotate(arena_->names()[arena_->rank()], status));
    }
    return lockstep_.Advance(timeout);
  }

  absl::StatusOr<Route> Run(const Call& call) override {
    if (arena_->failed()) [[unlikely]] {
      return arena_->failure();
    }
    return SlicedReduction::Suits(call, tuning_) ? RunWith<SlicedReduction>(call)
                                                 : RunWith<DirectExchange>(call);
  }

  Route Post(std::shared_ptr<Transfer> transfer) override {
    courier_.Post(std::move(transfer));
    return Route::kStaged;
  }

  void Drive(const Transfer& transfer, Deadline deadline) override {
    courier_.Drive(transfer, deadline);
  }

  absl::Status FinishTransfers(Duration timeout, Deadline deadline) override {
    return courier_.FinishTransfers(timeout, deadline);
  }

  void Abort(const absl::Status& cause) override { arena_->Fail(cause).IgnoreError(); }
  absl::Status failure() const override { return arena_->failure(); }

  absl::Status PresenceOf(int rank) const override {
    const bool here = arena_->PresenceOf(rank) == Arena::Presence::kHere;
    return here ? absl::OkStatus() : arena_->AbsenceError(rank);
  }

 private:
  // The steps that every collective shares. The first data rides with the signature, so agreeing
  // costs no step of its own.
  template <typename Algorithm>
  absl::StatusOr<Route> RunWith(const Call& call) {
    Algorithm algorithm(call, lockstep_, reducer_, tuning_);
    const Signature signature = Signature::Of(call, in_place_.Announce(call));
    lockstep_.next_head().signature = signature;
    if (signature.op == ReduceOp::kPremulSum) {
      lockstep_.next().factor = call.collective().reduction.factor;
    }
    if ((signature.flags & Signature::kWithheld) == 0) algorithm.Begin();
    SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));

    Agreement agreement(signature);
    for (int rank = 0; rank < call.size(); ++rank)
      agreement.Add(lockstep_.last_head(rank).signature);
    if (!agreement.reached()) [[unlikely]] {
      return agreement.refused_by_all() ? call.refusal() : ExplainDisagreement(call);
    }
    if (call.traits().reduces) reducer_.Begin(call, lockstep_);

    bool same_memory = false;
    if (agreement.any(Signature::kPlaced)) {
      SHOAL_ASSIGN_OR_RETURN(same_memory, in_place_.CheckOverlap(call));
    }
    bool zero_copy = false;
    if (agreement.any(Signature::kWithheld)) {
      SHOAL_ASSIGN_OR_RETURN(zero_copy, in_place_.TryRun(call));
      if (!zero_copy) {
        algorithm.Begin();
        SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
      }
    }
    while (!zero_copy && algorithm.Continue(agreement.longest())) {
      if (arena_->failed()) [[unlikely]] {
        return arena_->failure();
      }
      SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
    }
    // Zero copy ends with a barrier anyway.
    if ((same_memory && !zero_copy) || agreement.any(Signature::kCopiesOut)) {
      if (call.collective().copy_out != nullptr) (*call.collective().copy_out)();
      SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
    }
    return zero_copy ? Route::kInPlace : Route::kStaged;
  }

  // Every rank has seen the same signatures, so all come here, and take one more step in words.
  absl::Status ExplainDisagreement(const Call& call) {
    constexpr size_t kLongestDescription = 1024;
    const std::string own = call.Describe().substr(0, kLongestDescription - 1);
    std::memcpy(lockstep_.next_data(), own.c_str(), own.size() + 1);
    SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
    std::vector<std::string> descriptions;
    for (int rank = 0; rank < call.size(); ++rank) {
      const auto* text = rank == call.rank()
                             ? own.c_str()
                             : reinterpret_cast<const char*>(lockstep_.last_data(rank));
      descriptions.emplace_back(text, strnlen(text, kLongestDescription));
    }
    return arena_->Fail(DisagreementError(arena_->names(), descriptions));
  }

  const std::unique_ptr<Arena> arena_;
  const Tuning tuning_;
  Lockstep lockstep_;
  Reducer reducer_;
  InPlace in_place_;
  Courier courier_;
};

}  // namespace
}  // namespace shm

absl::StatusOr<std::unique_ptr<Communicator>> CreateShmCommunicator(
    Rendezvous& rendezvous, absl::Span<const int> members, std::optional<shm::Tuning> tuning) {
  SHOAL_ASSIGN_OR_RETURN(std::unique_ptr<shm::Arena> arena,
                         shm::Arena::Create(rendezvous, members));
  if (!tuning) tuning = shm::Tuning::For(arena->size(), arena->crowded());
  auto communicator = std::make_unique<shm::ShmCommunicator>(std::move(arena), *tuning);
  SHOAL_RETURN_IF_ERROR(communicator->Start(rendezvous.timeout()));
  return communicator;
}

}  // namespace shoal
