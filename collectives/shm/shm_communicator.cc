#include "collectives/shm/shm_communicator.h"

#include <algorithm>
#include <climits>
#include <type_traits>
#include <utility>

#include "base/settings.h"
#include "base/status.h"
#include "base/thread.h"
#include "collectives/group/group_segment.h"
#include "collectives/shm/direct_exchange.h"
#include "collectives/shm/lockstep.h"
#include "collectives/shm/reducer.h"
#include "collectives/shm/sliced_reduction.h"
#include "collectives/shm/zero_copy.h"
#include "collectives/signature.h"

namespace shoal {
namespace shm {
namespace {

class ShmCommunicator final : public Communicator {
 public:
  ShmCommunicator(GroupContext& context, const Tuning& tuning, std::function<absl::Status()> check)
      : context_(context),
        segment_(context.detector().segment()),
        tuning_(tuning),
        threaded_tuning_(tuning_.Threaded()),
        lockstep_(context, std::move(check)),
        reducer_(segment_.size(), tuning_.slice_from_bytes),
        zero_copy_(context, lockstep_, reducer_, tuning_) {}

  absl::StatusOr<Route> Run(const Call& call) override {
    if (segment_.failed()) [[unlikely]] {
      return context_.failure();
    }
    return SlicedReduction::Suits(call, tuning_) ? RunWith<SlicedReduction>(call)
                                                 : RunWith<DirectExchange>(call);
  }

 private:
  // The steps that every collective shares. The first data rides with the signature, so agreeing
  // costs no step of its own.
  template <typename Algorithm>
  absl::StatusOr<Route> RunWith(const Call& call) {
    const int threads = ThreadsFor(call);
    // How a threaded call is cut up depends on the peers' threads, so nothing is staged yet.
    const uint8_t threaded = threads > 1 ? Signature::kThreaded | Signature::kWithheld : 0;
    Signature& signature = lockstep_.next_head().signature;
    signature = Signature::Of(call, zero_copy_.Announce(call) | threaded);
    if (signature.op == ReduceOp::kPremulSum) {
      lockstep_.next().factor = call.collective().reduction.factor;
    }
    Algorithm algorithm(call, lockstep_, reducer_, tuning_, 1);
    if ((signature.flags & Signature::kWithheld) == 0 && call.longest() > 0) algorithm.Begin();
    SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));

    Agreement agreement(signature);
    for (int rank = 0; rank < call.size(); ++rank)
      agreement.Add(lockstep_.last_head(rank).signature);
    if (!agreement.reached()) [[unlikely]] {
      return agreement.refused_by_all() ? call.refusal() : Disagree(call);
    }
    if (call.traits().reduces) reducer_.Begin(call, lockstep_);

    bool same_memory = false;
    if (agreement.any(Signature::kPlaced)) {
      SHOAL_ASSIGN_OR_RETURN(same_memory, zero_copy_.CheckOverlap(call));
    }
    bool zero_copy = false;
    if (agreement.any(Signature::kWithheld)) {
      SHOAL_ASSIGN_OR_RETURN(zero_copy, RunWithheld<Algorithm>(call, agreement, threads));
    } else {
      // Such a call has one step, and between two ranks its data lies in the heads.
      if (std::is_same_v<Algorithm, DirectExchange> && agreement.longest() <= Head::kInlineBytes) {
        lockstep_.NoteStepHadNoData();
      }
      if (agreement.longest() > 0) SHOAL_RETURN_IF_ERROR(Finish(algorithm, call, agreement));
    }
    // Zero copy ends with a barrier anyway.
    if ((same_memory && !zero_copy) || agreement.any(Signature::kCopiesOut)) {
      if (call.collective().copy_out != nullptr) (*call.collective().copy_out)();
      SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
    }
    return zero_copy ? Route::kInPlace : Route::kStaged;
  }

  // For a call whose first step lacked some rank's data. True if it has been read in place.
  template <typename Algorithm>
  [[gnu::noinline]] absl::StatusOr<bool> RunWithheld(const Call& call, const Agreement& agreement,
                                                     int threads) {
    const bool all_threaded = agreement.all(Signature::kThreaded);
    absl::StatusOr<bool> in_place = zero_copy_.TryRun(call, threads, all_threaded);
    if (!in_place.ok() || *in_place) return in_place;
    // Staging goes at the pace of the slowest rank, and large steps would slow one with one thread.
    Algorithm algorithm(call, lockstep_, reducer_, all_threaded ? threaded_tuning_ : tuning_,
                        all_threaded ? threads : 1);
    algorithm.Begin();
    SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
    SHOAL_RETURN_IF_ERROR(Finish(algorithm, call, agreement));
    return false;
  }

  template <typename Algorithm>
  absl::Status Finish(Algorithm& algorithm, const Call& call, const Agreement& agreement) {
    if constexpr (requires { algorithm.ForbidRunningAhead(); }) {
      if (agreement.any(Signature::kPlaced)) algorithm.ForbidRunningAhead();
    }
    while (algorithm.Continue(agreement.longest())) {
      if (segment_.failed()) [[unlikely]] {
        return context_.failure();
      }
      SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
    }
    return absl::OkStatus();
  }

  // A call on one of Shoal's own threads runs beside the program's computation, which needs the
  // cores.
  int ThreadsFor(const Call& call) const {
    const Executor* const executor = call.collective().executor;
    if (call.longest() < tuning_.threads_from_bytes || executor == nullptr ||
        OnBackgroundThread()) {
      return 1;
    }
    const absl::StatusOr<Settings>& settings = Settings::OfThisProcess();
    const int forced = settings.ok() ? settings->threads : 0;
    const int most = forced > 0 ? forced : tuning_.cores > 0 ? tuning_.cores : segment_.own_cores();
    return std::clamp(executor->Concurrency(forced > 0 ? INT_MAX : most), 1, most);
  }

  // Every rank has seen the same signatures, so all come here.
  [[gnu::noinline]] absl::Status Disagree(const Call& call) {
    return context_.Fail(ExplainDisagreement(call, segment_.names(), [&](const Collective& gather) {
      return Run(Call(gather, call.rank(), call.size(), call.timeout())).status();
    }));
  }

  GroupContext& context_;
  GroupSegment& segment_;
  const Tuning tuning_;
  const Tuning threaded_tuning_;
  Lockstep lockstep_;
  Reducer reducer_;
  ZeroCopy zero_copy_;
};

}  // namespace
}  // namespace shm

std::unique_ptr<Communicator> MakeShmCommunicator(GroupContext& context, const shm::Tuning& tuning,
                                                  std::function<absl::Status()> check) {
  return std::make_unique<shm::ShmCommunicator>(context, tuning, std::move(check));
}

}  // namespace shoal
