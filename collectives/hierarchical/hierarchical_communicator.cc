#include "collectives/hierarchical/hierarchical_communicator.h"

#include <mutex>
#include <new>
#include <utility>

#include "base/status.h"
#include "collectives/group/failure_detector.h"
#include "collectives/hierarchical/copy_flows.h"
#include "collectives/hierarchical/links.h"
#include "collectives/hierarchical/pairwise_exchange.h"
#include "collectives/hierarchical/pipeline.h"
#include "collectives/hierarchical/reduction_flow.h"
#include "collectives/hierarchical/signature_exchange.h"
#include "collectives/hierarchical/split_reducer.h"
#include "collectives/signature.h"

namespace shoal {
namespace hierarchical {
namespace {

class HierarchicalCommunicator final : public Communicator {
 public:
  HierarchicalCommunicator(GroupContext& context, std::shared_ptr<Network> network,
                           const Tuning& tuning, const shm::Tuning& local_tuning)
      : context_(context),
        tuning_(tuning),
        links_(context, std::move(network), local_tuning),
        reducer_(links_, tuning.rank_order),
        signatures_(links_, reducer_, tuning.eager_bytes),
        pipeline_(links_),
        pairwise_(links_, tuning.block_bytes) {}

  absl::StatusOr<Route> Run(const Call& call) override {
    const std::lock_guard lock(mutex_);
    const shm::GroupSegment& segment = context_.detector().segment();
    absl::Status status;
    try {
      status = segment.failed() ? context_.failure() : RunSteps(call);
    } catch (const std::bad_alloc&) {
      status = context_.Fail(absl::ResourceExhaustedError(context_.names()[context_.rank()] +
                                                          " has no memory for staging"));
    }
    if (status.ok())
      return context_.topology().most_ranks() > 1 ? Route::kHierarchical : Route::kGloo;
    if (segment.failed()) Abandon();  // Requests may lie in the caller's memory.
    return status;
  }

  // Gloo's thread spins on a connection whose request has been destroyed, until that is closed.
  void Disconnect() override {
    std::unique_lock lock(mutex_);
    Abandon();
    const std::shared_ptr<Network> closing = links_.TakeNetwork();
    lock.unlock();
  }

 private:
  absl::Status RunSteps(const Call& call) {
    using enum SignatureExchange::Result::Kind;
    links_.set_timeout(call.timeout());
    SHOAL_ASSIGN_OR_RETURN(const SignatureExchange::Result outcome, signatures_.Run(call));
    if (outcome.kind == kRefusedByAll) return call.refusal();
    if (outcome.kind == kDisagreed) {
      // The pipeline stages the words, so they may go even if it fails.
      return context_.Fail(
          ExplainDisagreement(call, context_.names(), [&](const Collective& words) {
            const Call gather(words, call.rank(), call.size(), call.timeout());
            return MoveData(gather, gather.longest());
          }));
    }
    if (outcome.kind == kAgreed) SHOAL_RETURN_IF_ERROR(MoveData(call, outcome.longest));
    if (!signatures_.same_memory()) return absl::OkStatus();
    if (call.collective().copy_out != nullptr) (*call.collective().copy_out)();
    return links_.Locally(Barrier(), /*awaited=*/true);
  }

  absl::Status MoveData(const Call& call, size_t longest) {
    const size_t block_bytes =
        tuning_.BlockFor(longest * (call.traits().uniform() ? 1 : call.size()));
    switch (call.collective().operation) {
      using enum Operation;
      case kAllReduce:
      case kReduce:
      case kReduceScatter:
        return pipeline_.Run(ReductionFlow(call, longest, block_bytes, links_, reducer_));
      case kBroadcast:
        return pipeline_.Run(BroadcastFlow(call, block_bytes, links_));
      case kAllGather:
        return pipeline_.Run(AllGatherFlow(call, longest, block_bytes, links_));
      case kGather:
      case kScatter:
      case kAllToAll:
        return pairwise_.Run(call, longest);
      case kBarrier:
      case kSend:
      case kReceive:
        break;
    }
    return absl::OkStatus();
  }

  void Abandon() {
    signatures_.Abandon();
    pipeline_.Abandon();
    pairwise_.Abandon();
  }

  GroupContext& context_;
  const Tuning tuning_;
  std::mutex mutex_;  // Keeps Disconnect out of a call.
  Links links_;       // Before all that has requests on its network.
  SplitReducer reducer_;
  SignatureExchange signatures_;
  Pipeline pipeline_;
  PairwiseExchange pairwise_;
};

}  // namespace
}  // namespace hierarchical

std::unique_ptr<Communicator> MakeHierarchicalCommunicator(
    GroupContext& context, std::shared_ptr<Network> network,
    std::optional<hierarchical::Tuning> tuning, const shm::Tuning& local_tuning) {
  return std::make_unique<hierarchical::HierarchicalCommunicator>(
      context, std::move(network),
      tuning.value_or(hierarchical::Tuning::For(context.topology().machines())), local_tuning);
}

}  // namespace shoal
