#include "collectives/shm/shm_communicator.h"

#include <utility>

#include "base/status.h"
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
  ShmCommunicator(GroupContext& context, std::optional<Tuning> tuning,
                  std::function<absl::Status()> check)
      : context_(context),
        segment_(context.detector().segment()),
        tuning_(tuning.value_or(Tuning::For(segment_.size(), segment_.oversubscribed()))),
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
    Algorithm algorithm(call, lockstep_, reducer_, tuning_);
    const Signature signature = Signature::Of(call, zero_copy_.Announce(call));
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
      return agreement.refused_by_all() ? call.refusal() : Disagree(call);
    }
    if (call.traits().reduces) reducer_.Begin(call, lockstep_);

    bool same_memory = false;
    if (agreement.any(Signature::kPlaced)) {
      SHOAL_ASSIGN_OR_RETURN(same_memory, zero_copy_.CheckOverlap(call));
    }
    bool zero_copy = false;
    if (agreement.any(Signature::kWithheld)) {
      SHOAL_ASSIGN_OR_RETURN(zero_copy, zero_copy_.TryRun(call));
      if (!zero_copy) {
        algorithm.Begin();
        SHOAL_RETURN_IF_ERROR(lockstep_.Advance(call.timeout()));
      }
    }
    while (!zero_copy && algorithm.Continue(agreement.longest())) {
      if (segment_.failed()) [[unlikely]] {
        return context_.failure();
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

  // Every rank has seen the same signatures, so all come here.
  [[gnu::noinline]] absl::Status Disagree(const Call& call) {
    return context_.Fail(ExplainDisagreement(call, segment_.names(), [&](const Collective& gather) {
      return Run(Call(gather, call.rank(), call.size(), call.timeout())).status();
    }));
  }

  GroupContext& context_;
  GroupSegment& segment_;
  const Tuning tuning_;
  Lockstep lockstep_;
  Reducer reducer_;
  ZeroCopy zero_copy_;
};

}  // namespace
}  // namespace shm

std::unique_ptr<Communicator> MakeShmCommunicator(GroupContext& context,
                                                  std::optional<shm::Tuning> tuning,
                                                  std::function<absl::Status()> check) {
  return std::make_unique<shm::ShmCommunicator>(context, tuning, std::move(check));
}

}  // namespace shoal
