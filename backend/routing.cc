#include "backend/routing.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/wire.h"
#include "collectives/group/failure_detector.h"
#include "collectives/hierarchical/hierarchical_communicator.h"
#include "collectives/net/connect.h"
#include "collectives/shm/shm_communicator.h"
#include "ipc/shared_memory.h"
#include "rendezvous/machines.h"
#include "rendezvous/rendezvous.h"

namespace shoal {
namespace {

// The same on all ranks.
struct Plan {
  std::vector<std::vector<int>> machines;
  bool uses_gloo = false;
  std::string why_gloo;
  bool surprising = false;  // The ranks' memory could have been shared, for all that a user knows.
  std::vector<std::string> machine_names;  // Empty if the ranks were never asked.
};

// What `shoal status` calls this rank's machine.
std::string MachineName(const Settings& settings) {
  if (!settings.machine.empty()) return settings.machine;
  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

Plan EveryRankAlone(int size, std::string why, bool surprising) {
  Plan plan = {.uses_gloo = true, .why_gloo = std::move(why), .surprising = surprising};
  for (int rank = 0; rank < size; ++rank) plan.machines.push_back({rank});
  return plan;
}

absl::StatusOr<Plan> MakePlan(Rendezvous& rendezvous, const Settings& settings) {
  const RankNames& names = rendezvous.names();
  if (settings.force_gloo) return EveryRankAlone(names.size(), settings.Terms(), false);

  SHOAL_ASSIGN_OR_RETURN(const std::vector<Machine> found, FindMachines(rendezvous));
  // A shortage is an error, like any later one. A refusal is a property of the sandbox.
  absl::Status trial = ipc::SharedMemory::Create("shoal-trial", 1).status();
  if (absl::IsResourceExhausted(trial)) return rendezvous.AllGather(trial).status();
  SHOAL_ASSIGN_OR_RETURN(
      const std::vector<std::string> answers,
      rendezvous.AllGather(Encode(settings.machine, trial.message(), MachineName(settings))));

  Plan plan;
  std::vector<std::string> machine_of_rank(names.size());
  for (const Machine& machine : found) {
    if (!plan.machines.empty() && !plan.surprising) {
      plan.why_gloo = absl::StrCat(
          names[machine.ranks[0]], " can't share memory with ", names[0], ": ",
          machine.other_user ? "it runs as another user"
                             : "it is on another machine or in another network namespace");
      plan.surprising = machine.other_user;
    }
    std::map<std::string, std::vector<int>> labelled;
    for (const int rank : machine.ranks) {
      std::string label;
      std::string refusal;
      if (!Decode(answers[rank], label, refusal, machine_of_rank[rank])) {
        return absl::DataLossError(names[rank] + " wrote a damaged message");
      }
      if (!refusal.empty()) {
        return EveryRankAlone(
            names.size(), absl::StrCat(names[rank], " can't make shared memory: ", refusal), true);
      }
      labelled[label].push_back(rank);
    }
    for (auto& [label, ranks] : labelled) plan.machines.push_back(std::move(ranks));
  }
  std::ranges::sort(plan.machines);
  for (const std::vector<int>& ranks : plan.machines) {
    plan.machine_names.push_back(machine_of_rank[ranks[0]]);
  }
  plan.uses_gloo = plan.machines.size() > 1;
  if (found.size() == 1) plan.why_gloo = "the ranks differ in SHOAL_MACHINE";
  return plan;
}

void Report(const Plan& plan, const RankNames& names, const Settings& settings) {
  if (plan.surprising) SayOnce(plan.why_gloo + ". Using Gloo, which is slower");
  if (!settings.verbose) return;
  std::string text = plan.uses_gloo ? "a group uses Gloo, as " + plan.why_gloo
                                    : "a group uses shared memory alone";
  for (const std::vector<int>& ranks : plan.machines) {
    absl::StrAppend(&text, "\n  one machine: ", names.List(ranks));
  }
  SayOnce(text);
}

absl::StatusOr<std::unique_ptr<shm::GroupSegment>> MakeSegment(Rendezvous& rendezvous,
                                                               const Plan& plan,
                                                               const Topology& topology,
                                                               RecordMemory& record) {
  if (!plan.uses_gloo || topology.most_ranks() > 1) {
    return shm::GroupSegment::Create(rendezvous, topology.neighbours(), &record);
  }
  record.HoldAlone();
  auto segment = shm::GroupSegment::CreatePrivate(rendezvous.names().Subset(topology.neighbours()));
  return segment.ok() ? std::move(segment) : rendezvous.AllGather(segment.status()).status();
}

// Enters the group. Null if it has one machine.
absl::StatusOr<std::unique_ptr<Network>> Enter(GroupContext& context, Store& store,
                                               Rendezvous& rendezvous, const Plan& plan,
                                               NetworkFactory factory) {
  const Topology& topology = context.topology();
  auto record =
      std::make_unique<RecordMemory>(topology, context.names(), context.run(), plan.machine_names);
  SHOAL_ASSIGN_OR_RETURN(auto segment, MakeSegment(rendezvous, plan, topology, *record));
  std::optional<net::Connector> connector;
  std::unique_ptr<net::ControlConnections> control;
  if (topology.machines() > 1) {
    if (factory == nullptr) {
      return rendezvous
          .AllGather(absl::UnimplementedError(
              absl::StrCat("the group needs Gloo, as ", plan.why_gloo,
                           ". Link shoal_gloo, and set GroupOptions::network to GlooNetwork(), or "
                           "to ConnectGloo with the headers in backend/")))
          .status();
    }
    SHOAL_ASSIGN_OR_RETURN(control,
                           connector.emplace(store, rendezvous, topology).ConnectControl());
  }
  SHOAL_RETURN_IF_ERROR(context.Enter(
      std::make_shared<FailureDetector>(topology, std::move(segment), std::move(control)),
      std::move(record)));
  if (!connector) return nullptr;

  // No rank is through until all have connected.
  const auto check = [&]() -> absl::Status {
    for (int rank = 0; rank < context.size(); ++rank) {
      if (context.detector().PresenceOf(rank) == Presence::kHere || !context.failure().ok())
        continue;
      const absl::Status error = connector->PeersError();
      return context.Fail(error.ok() ? DiedWhileFormingError(context.names(), rank) : error);
    }
    return context.failure();
  };
  absl::StatusOr<std::unique_ptr<Network>> network = connector->ConnectNetwork(factory, check);
  return network.ok() ? std::move(network) : context.FailHere(network.status());
}

}  // namespace

absl::StatusOr<Joined> Connect(Store& store, int rank, const RankNames& names, Duration timeout,
                               NetworkFactory factory, const JoinOverrides& overrides) {
  const absl::StatusOr<Settings>& settings = Settings::OfThisProcess();
  // A rank with a bad setting still meets its peers, so that they hear why it fails.
  const auto rendezvous = Rendezvous::Join(
      store, rank, names,
      settings.ok() ? settings->Terms() : std::string(settings.status().message()), timeout);
  SHOAL_RETURN_IF_ERROR(rendezvous.status());
  if (!settings.ok()) return (*rendezvous)->AllGather(settings.status()).status();

  Plan plan = {overrides.machines, overrides.machines.size() > 1 || overrides.hierarchical_tuning};
  if (plan.machines.empty()) {
    SHOAL_ASSIGN_OR_RETURN(plan, MakePlan(**rendezvous, *settings));
  }
  Joined joined = {std::make_unique<GroupContext>(Topology(plan.machines, rank), names,
                                                  (*rendezvous)->run(), timeout)};
  GroupContext& context = *joined.context;
  SHOAL_ASSIGN_OR_RETURN(const std::shared_ptr<Network> network,
                         Enter(context, store, **rendezvous, plan, factory));
  if (rank == 0) Report(plan, names, *settings);

  const shm::GroupSegment& segment = context.detector().segment();
  const shm::Tuning tuning = overrides.shm_tuning
                                 ? *overrides.shm_tuning
                                 : shm::Tuning::For(segment.size(), segment.oversubscribed());
  joined.communicator =
      plan.uses_gloo
          ? MakeHierarchicalCommunicator(context, network, overrides.hierarchical_tuning, tuning)
          : MakeShmCommunicator(context, tuning);
  joined.messages = std::make_unique<ProgressEngine>(context, network, tuning);
  Communicator* const communicator = joined.communicator.get();
  const absl::Status started = joined.messages->Start([=] { communicator->Disconnect(); });
  if (!started.ok()) return context.FailHere(started);
  const Collective barrier = Barrier();
  SHOAL_RETURN_IF_ERROR(communicator->Run(Call(barrier, rank, names.size(), timeout)).status());
  return joined;
}

}  // namespace shoal
