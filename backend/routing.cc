#include "backend/routing.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/wire.h"
#include "collectives/hierarchical/hierarchical_communicator.h"
#include "collectives/shm/shm_communicator.h"
#include "ipc/shared_memory.h"
#include "rendezvous/machines.h"
#include "rendezvous/rendezvous.h"

namespace shoal {
namespace {

// The same on all ranks.
struct Plan {
  std::vector<std::vector<int>> machines;
  std::string why_gloo;     // Empty if shared memory is enough.
  bool surprising = false;  // The ranks' memory could have been shared, for all that a user knows.
};

Plan EveryRankAlone(int size, std::string why, bool surprising) {
  Plan plan = {.why_gloo = std::move(why), .surprising = surprising};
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
  SHOAL_ASSIGN_OR_RETURN(const std::vector<std::string> answers,
                         rendezvous.AllGather(Encode(settings.machine, trial.message())));

  Plan plan;
  for (const Machine& machine : found) {
    if (!plan.machines.empty() && !plan.surprising) {
      plan.why_gloo = absl::StrCat(names[machine.ranks[0]], " can't share memory with ", names[0],
                                   ": ", machine.why_apart);
      plan.surprising = absl::StrContains(machine.why_apart, "another user");
    }
    std::map<std::string, std::vector<int>> labelled;
    for (const int rank : machine.ranks) {
      std::string label;
      std::string refusal;
      if (!Decode(answers[rank], label, refusal)) {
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
  if (plan.machines.size() > 1 && plan.why_gloo.empty()) {
    plan.why_gloo = "the ranks differ in SHOAL_MACHINE";
  }
  return plan;
}

void Report(const Plan& plan, const RankNames& names, const Settings& settings) {
  if (plan.surprising) SayOnce(plan.why_gloo + ". Using Gloo, which is slower");
  if (!settings.verbose) return;
  std::string text = plan.why_gloo.empty() ? "a group uses shared memory alone"
                                           : "a group uses Gloo, as " + plan.why_gloo;
  for (const std::vector<int>& ranks : plan.machines) {
    absl::StrAppend(&text, "\n  one machine: ", names.List(ranks));
  }
  SayOnce(text);
}

}  // namespace

absl::StatusOr<Joined> Connect(Store& store, int rank, const RankNames& names, Duration timeout,
                               NetworkFactory network) {
  const absl::StatusOr<Settings>& settings = Settings::OfThisProcess();
  // A rank with a bad setting still meets its peers, so that they hear why it fails.
  const auto rendezvous = Rendezvous::Join(
      store, rank, names,
      settings.ok() ? settings->Terms() : std::string(settings.status().message()), timeout);
  SHOAL_RETURN_IF_ERROR(rendezvous.status());
  if (!settings.ok()) return (*rendezvous)->AllGather(settings.status()).status();

  SHOAL_ASSIGN_OR_RETURN(Plan plan, MakePlan(**rendezvous, *settings));
  Joined joined = {.run = (*rendezvous)->run(), .on_one_machine = plan.why_gloo.empty()};
  if (joined.on_one_machine) {
    if (rank == 0) Report(plan, names, *settings);
    SHOAL_ASSIGN_OR_RETURN(joined.communicator,
                           CreateShmCommunicator(**rendezvous, plan.machines[0]));
    return joined;
  }
  absl::StatusOr<std::string> ready = "";
  if (network == nullptr && names.size() > 1) {
    ready = absl::UnimplementedError(absl::StrCat(
        "the group needs Gloo, as ", plan.why_gloo,
        ". Link //collectives/gloo:gloo_network, and set GroupOptions::network to ConnectGloo"));
  }
  SHOAL_RETURN_IF_ERROR((*rendezvous)->AllGather(ready).status());
  if (rank == 0) Report(plan, names, *settings);
  SHOAL_ASSIGN_OR_RETURN(
      joined.communicator,
      CreateHierarchicalCommunicator(store, **rendezvous, std::move(plan.machines), network));
  return joined;
}

}  // namespace shoal
