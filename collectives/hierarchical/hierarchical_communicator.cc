#include "collectives/hierarchical/hierarchical_communicator.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <new>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "collectives/gloo/address_book.h"
#include "collectives/hierarchical/connect.h"
#include "collectives/hierarchical/copy_flows.h"
#include "collectives/hierarchical/links.h"
#include "collectives/hierarchical/pairwise_exchange.h"
#include "collectives/hierarchical/pipeline.h"
#include "collectives/hierarchical/post_office.h"
#include "collectives/hierarchical/reduction_flow.h"
#include "collectives/hierarchical/roll_call.h"
#include "collectives/hierarchical/split_reducer.h"
#include "collectives/hierarchical/topology.h"
#include "collectives/hierarchical/watch.h"
#include "collectives/shm/shm_communicator.h"
#include "collectives/signature.h"

namespace shoal {
namespace hierarchical {
namespace {

class HierarchicalCommunicator final : public Communicator {
 public:
  // `local` joins this machine's ranks, and `mesh` all ranks. Either is null if it is not needed.
  HierarchicalCommunicator(Topology topology, const RankNames& names, const Tuning& tuning,
                           std::unique_ptr<Communicator> local, std::unique_ptr<Network> mesh)
      : topology_(std::move(topology)),
        tuning_(tuning),
        local_(std::move(local)),
        mesh_(std::move(mesh)),
        watch_(topology_.rank(), names, local_.get(), mesh_.get()),
        post_office_(watch_, mesh_.get(), tuning.frame_bytes),
        links_(topology_, watch_, local_.get()),
        reducer_(links_, tuning.rank_order),
        pipeline_(links_),
        pairwise_(links_, mesh_.get(), tuning.block_bytes) {}

  ~HierarchicalCommunicator() override {
    post_office_.Close();
    watch_.Leave();
  }

  // `leaders` is null on other ranks. An error, as from connecting it, is every rank's.
  absl::Status Start(absl::StatusOr<std::unique_ptr<Network>> leaders, Duration timeout) {
    const absl::Status watching = watch_.Start([this] { post_office_.Tend(); });
    if (!watching.ok()) return watch_.Fail(Annotate(watch_.names()[watch_.rank()], watching));
    if (!leaders.ok()) return watch_.Fail(leaders.status());
    links_.Connect(*std::move(leaders));
    roll_call_.emplace(links_, watch_, reducer_, tuning_.eager_bytes);
    const Collective barrier = Barrier();
    return Run(Call(barrier, topology_.rank(), topology_.size(), timeout)).status();
  }

  absl::StatusOr<Route> Run(const Call& call) override {
    absl::Status status = watch_.failure();
    try {
      if (status.ok()) status = RunSteps(call);
    } catch (const std::bad_alloc&) {
      status = watch_.Fail(absl::ResourceExhaustedError(watch_.names()[watch_.rank()] +
                                                        " has no memory for staging"));
    }
    if (status.ok()) return local_ != nullptr ? Route::kHierarchical : Route::kGloo;
    if (!watch_.failure().ok()) {
      pipeline_.Abandon();
      roll_call_->Abandon();
      links_.Disconnect();
    }
    return status;
  }

  Route Post(std::shared_ptr<Transfer> transfer) override {
    post_office_.Post(std::move(transfer));
    return Route::kGloo;
  }

  void Drive(const Transfer& /*transfer*/, Deadline /*deadline*/) override {}

  absl::Status FinishTransfers(Duration timeout, Deadline deadline) override {
    return post_office_.FinishTransfers(timeout, deadline);
  }

  void Abort(const absl::Status& cause) override { watch_.Fail(cause).IgnoreError(); }
  absl::Status failure() const override { return watch_.failure(); }

  absl::Status PresenceOf(int rank) const override {
    const bool here = watch_.PresenceOf(rank) == Watch::Presence::kHere;
    return here ? absl::OkStatus() : watch_.AbsenceError(rank);
  }

 private:
  absl::Status RunSteps(const Call& call) {
    using enum RollCall::Verdict::Kind;
    links_.set_timeout(call.timeout());
    SHOAL_ASSIGN_OR_RETURN(const RollCall::Verdict verdict, roll_call_->Run(call));
    if (verdict.kind == kRefusedByAll) return call.refusal();
    if (verdict.kind == kDisagreed) return ExplainDisagreement(call);
    if (verdict.kind == kAgreed) SHOAL_RETURN_IF_ERROR(MoveData(call, verdict.longest));
    if (!roll_call_->same_memory()) return absl::OkStatus();
    if (call.collective().copy_out != nullptr) (*call.collective().copy_out)();
    return links_.Locally(Barrier(), /*awaited=*/true);
  }

  absl::Status MoveData(const Call& call, size_t longest) {
    const size_t block_bytes =
        tuning_.BlockFor(longest * (call.traits().uniform() ? 1 : call.size()));
    const Operation operation = call.collective().operation;
    if (call.traits().reduces) {
      return pipeline_.Run(ReductionFlow(call, longest, block_bytes, links_, reducer_));
    }
    if (operation == Operation::kBroadcast) {
      return pipeline_.Run(BroadcastFlow(call, block_bytes, links_));
    }
    if (operation == Operation::kAllGather) {
      return pipeline_.Run(AllGatherFlow(call, longest, block_bytes, links_));
    }
    return pairwise_.Run(call, longest);
  }

  // All ranks have the same verdict, so all come here, and gather their calls in words.
  absl::Status ExplainDisagreement(const Call& call) {
    constexpr size_t kLongestDescription = 1024;
    std::string own = call.Describe();
    own.resize(kLongestDescription);
    std::string all(kLongestDescription * call.size(), 0);
    const Collective gather = AllGather(own, all);
    // The pipeline stages both, so they may go even if it fails.
    SHOAL_RETURN_IF_ERROR(
        MoveData(Call(gather, call.rank(), call.size(), call.timeout()), kLongestDescription));
    std::vector<std::string> descriptions;
    for (int rank = 0; rank < call.size(); ++rank) {
      const char* text = &all[rank * kLongestDescription];
      descriptions.emplace_back(text, strnlen(text, kLongestDescription));
    }
    return watch_.Fail(DisagreementError(watch_.names(), descriptions));
  }

  // In this order, every parcel is destroyed before its network.
  const Topology topology_;
  const Tuning tuning_;
  const std::unique_ptr<Communicator> local_;
  const std::unique_ptr<Network> mesh_;
  mutable Watch watch_;
  PostOffice post_office_;
  Links links_;
  SplitReducer reducer_;
  std::optional<RollCall> roll_call_;
  Pipeline pipeline_;
  PairwiseExchange pairwise_;
};

}  // namespace
}  // namespace hierarchical

absl::StatusOr<std::unique_ptr<Communicator>> CreateHierarchicalCommunicator(
    Store& store, Rendezvous& rendezvous, std::vector<std::vector<int>> machines,
    NetworkFactory connect, std::optional<hierarchical::Tuning> tuning) {
  using hierarchical::ConnectNetwork;
  const hierarchical::Topology topology(std::move(machines), rendezvous.rank());
  std::unique_ptr<Communicator> local;
  if (topology.most_ranks() > 1) {
    SHOAL_ASSIGN_OR_RETURN(local, CreateShmCommunicator(rendezvous, topology.neighbours()));
  }

  // All ranks are here by now, and nothing can interrupt Gloo while it connects.
  const Duration timeout = std::min<Duration>(
      rendezvous.timeout(),
      std::chrono::seconds(30) + topology.size() * std::chrono::milliseconds(100));
  const std::string prefix = "shoal/" + rendezvous.run().ToHex();
  const auto of_ranks = std::make_shared<AddressBook>(store, prefix + "/ranks/", timeout);
  const auto of_leaders = std::make_shared<AddressBook>(store, prefix + "/leaders/", timeout);
  const absl::Cleanup close = [&] {
    of_ranks->Close();
    of_leaders->Close();
  };
  const std::string& name = rendezvous.names()[topology.rank()];
  SHOAL_ASSIGN_OR_RETURN(
      std::unique_ptr<Network> mesh,
      ConnectNetwork(connect, of_ranks, topology.rank(), topology.size(), name, timeout));
  auto communicator = std::make_unique<hierarchical::HierarchicalCommunicator>(
      topology, rendezvous.names(), tuning.value_or(hierarchical::Tuning::For(topology.machines())),
      std::move(local), std::move(mesh));
  SHOAL_RETURN_IF_ERROR(communicator->Start(
      topology.leads()
          ? ConnectNetwork(connect, of_leaders, topology.home(), topology.machines(), name, timeout)
          : std::unique_ptr<Network>(),
      rendezvous.timeout()));
  return communicator;
}

}  // namespace shoal
