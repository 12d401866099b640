// Groups of random sizes make random calls, on one machine or several, until a rank is killed or
// cut off at a random moment. Every result and every error is checked. A round's seed fixes all
// that its ranks do, though not how the kernel schedules them. SOAK_SEED is the first round's seed,
// and SOAK_ROUNDS their number. In a second test the survivors shrink the group and go on, while
// more ranks are killed. SOAK_KILLS is the least number of kills in that one.

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <list>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "collectives/gloo/gloo_network.h"
#include "collectives/signature.h"
#include "ipc/endpoint.h"
#include "tests/cc/cases.h"
#include "tests/cc/groups.h"
#include "tests/cc/memory_network.h"

namespace shoal::testing {
namespace {

// The same numbers with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(MixBits(seed)) {}

  uint32_t Below(uint32_t limit) { return MixBits(++state_) % limit; }
  bool OneIn(uint32_t chances) { return Below(chances) == 0; }

  // Under 2^bits, with each order of magnitude as likely as the next.
  uint32_t Spread(uint32_t bits) { return Below(1U << Below(bits + 1)); }

  // Mostly small, as those calls stress the protocol most, but at times past every threshold.
  size_t Count() { return OneIn(250) ? (1U << 14) + Spread(19) : Spread(OneIn(8) ? 14 : 8); }

 private:
  uint64_t state_;
};

// In memory that all ranks share. One survivor counts for its group.
struct Totals {
  std::atomic<uint64_t> collectives;
  std::atomic<uint64_t> in_place;
  std::atomic<uint64_t> messages;
};

#ifdef __SANITIZE_THREAD__
constexpr bool kRanksAreThreads = true;
#else
constexpr bool kRanksAreThreads = false;
#endif

struct Round {
  explicit Round(uint64_t seed) : seed(seed) {
    Dice dice(seed);
    size = 2 + static_cast<int>(dice.Below(dice.OneIn(8) ? 6 : 3));
    bursts = dice.Below(1800);
    if (!dice.OneIn(8)) victim = dice.Below(size);
    placing = Placing::OneMachine(size);
    if (seed % 2 == 0) {
      // Sums are in rank order, as the cases expect, if only the first machine has several ranks.
      auto& machines = placing.overrides.machines;
      machines[0].resize(1 + dice.Below(size - 1));
      for (int rank = machines[0].size(); rank < size; ++rank) machines.push_back({rank});
      placing.threads = kRanksAreThreads || seed % 4 == 0;
      placing.network = placing.threads ? ConnectInMemory : ConnectGloo;
      bursts /= 8;
    }
    if (placing.threads) {
      cut = victim.has_value();
    }
    if (placing.threads || kRanksAreThreads) victim.reset();
  }

  uint64_t seed;
  int size;
  uint32_t bursts;  // After these, the round ends or the victim's clock starts.
  std::optional<int> victim;
  bool cut = false;  // Whether the last rank is cut off instead.
  Placing placing;
  std::vector<int> doomed;  // In a group that shrinks: all who will be killed, by global rank.
};

void DieAfter(uint32_t nanoseconds) {
  sigevent event = {};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  timer_t timer = {};
  const itimerspec delay = {.it_value = {.tv_nsec = nanoseconds + 1}};
  ASSERT_EQ(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
  ASSERT_EQ(timer_settime(timer, 0, &delay, nullptr), 0);
}

class Soaker {
 public:
  Soaker(ProcessGroup& group, const Round& round)
      : group_(group),
        round_(round),
        common_(~round.seed),
        own_(MixBits(round.seed) + group.rank()) {}

  void Run(Totals& totals) {
    for (uint32_t burst = 0; !over_ && (round_.victim || round_.cut || burst < round_.bursts);
         ++burst) {
      if (burst == round_.bursts && round_.victim == group_.rank()) DieAfter(own_.Spread(23));
      if (burst == round_.bursts && round_.cut && group_.rank() == group_.size() - 1) {
        CutOff(group_.rank());
        group_.SetTimeout(std::chrono::milliseconds(20));
      }
      Burst();
    }
    if (group_.rank() != (round_.victim == 0 ? 1 : 0)) return;
    totals.collectives += collectives_;
    totals.messages += messages_;
    for (const Traffic& row : group_.traffic()) {
      if (row.route == Route::kInPlace) totals.in_place += row.calls;
    }
  }

 private:
  // A few collectives at once, at times while a message goes to every rank.
  void Burst() {
    const int size = group_.size();
    std::vector<uint32_t> sent;
    std::vector<uint32_t> received;
    std::vector<Work> transfers;
    const int shift = common_.OneIn(6) ? 1 + static_cast<int>(common_.Below(size - 1)) : 0;
    const int source = (group_.rank() + size - shift) % size;
    const uint32_t stamp = common_.Below(1U << 30);
    if (shift > 0) {
      const int tag = static_cast<int>(common_.Below(3));
      received.resize(common_.Count());
      sent = Message(group_.rank(), stamp, received.size());
      for (const bool first = own_.OneIn(2); const bool sending : {first, !first}) {
        Dawdle();
        transfers.push_back(sending ? group_.Send(sent, (group_.rank() + shift) % size, tag)
                                    : group_.Receive(received, source, tag));
      }
    }

    std::list<std::pair<Case, Work>> calls;
    for (uint32_t left = 1 + common_.Spread(3); left > 0; --left) {
      auto& [c, work] =
          calls.emplace_back(std::piecewise_construct, std::tuple(DrawCase(), group_.rank(), size),
                             std::tuple(Work::Finished({})));
      Dawdle();
      work =
          own_.OneIn(4) ? group_.Start(c.collective()) : Work::Finished(group_.Run(c.collective()));
    }
    for (const auto& [c, work] : calls) {
      if (Succeeded(work)) Tally(c.Right(), collectives_);
    }
    if (shift > 0 && std::ranges::count_if(transfers, [&](auto& t) { return Succeeded(t); }) == 2) {
      Tally(::testing::AssertionResult(received == Message(source, stamp, received.size()))
                << "a message of " << received.size(),
            messages_);
    }
  }

  CaseSpec DrawCase() {
    const uint32_t placement = common_.Below(4);  // All shared, mixed, or else all private.
    return {.operation = kCollectives[common_.Below(kCollectives.size())],
            .count = common_.Count(),
            .root = static_cast<int>(common_.Below(group_.size())),
            .uneven = common_.OneIn(4),
            .shared = placement == 0 || (placement == 1 && own_.OneIn(2)),
            .seed = common_.Below(1U << 30)};
  }

  static std::vector<uint32_t> Message(int sender, uint32_t stamp, size_t count) {
    std::vector<uint32_t> values(count);
    std::iota(values.begin(), values.end(), stamp + sender * 1'000'003);
    return values;
  }

  // At times for long enough that the peers go to sleep.
  void Dawdle() {
    if (own_.OneIn(200)) std::this_thread::sleep_for(std::chrono::microseconds(own_.Spread(12)));
  }

  // The one error that may happen is the victim's death, or the cut's timeout.
  bool Succeeded(const Work& work) {
    const absl::Status status = work.Wait();
    if (status.ok()) return true;
    if (round_.cut) {
      EXPECT_THAT(status, FailsWith("timed out (the timeout is 20ms)"));
    } else if (!round_.doomed.empty()) {
      const Failure failure = Failure::Of(status).value_or(Failure());
      EXPECT_EQ(failure.kind, Failure::Kind::kDied) << status;
      EXPECT_THAT(failure.ranks, ::testing::IsSubsetOf(round_.doomed));
    } else {
      EXPECT_THAT(status, IsFailure(Failure::Kind::kDied, {round_.victim.value_or(-1)}));
    }
    over_ = true;
    return false;
  }

  void Tally(const ::testing::AssertionResult& right, uint64_t& count) {
    EXPECT_TRUE(right);
    // So that the peers fail too: a victim's own verdict dies with it.
    if (!right) group_.Abort("got a wrong value");
    ++count;
  }

  ProcessGroup& group_;
  const Round& round_;
  Dice common_;  // Falls the same on all ranks.
  Dice own_;
  bool over_ = false;
  uint64_t collectives_ = 0;
  uint64_t messages_ = 0;
};

uint64_t Setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no thread runs yet.
  return text == nullptr ? otherwise : std::strtoull(text, nullptr, 10);
}

// In memory that forked ranks share.
template <typename T>
T& MakeShared() {
  return *new (mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))
      T();
}

TEST(Soak, EveryResultIsRightAndEveryDeathIsNamed) {
  auto& totals = MakeShared<Totals>();
  const uint64_t first = Setting("SOAK_SEED", 1);
  const uint64_t rounds = Setting("SOAK_ROUNDS", 20);
  uint64_t kills = 0;
  uint64_t cuts = 0;
  for (uint64_t seed = first; seed < first + rounds; ++seed) {
    const Round round(seed);
    RunPlacing(
        round.placing, [&](ProcessGroup& group) { Soaker(group, round).Run(totals); },
        round.victim ? std::set{*round.victim} : std::set<int>());
    ASSERT_FALSE(HasFailure()) << "Repeat it with: make soak SEED=" << seed << " ROUNDS=1";
    kills += round.victim.has_value();
    cuts += round.cut;
  }
  std::puts(absl::StrCat(rounds, " groups from seed ", first, ": ", totals.collectives.load(),
                         " collectives (", totals.in_place.load(), " read in place), ",
                         totals.messages.load(), " exchanges of messages, ", kills, " kills, ",
                         cuts, " cuts")
                .c_str());
}

#ifndef __SANITIZE_THREAD__

// What a rank must give back once it has destroyed its groups. The allocator keeps its own.
struct Holdings {
  static Holdings OfThisProcess() {
    using Listing = std::filesystem::directory_iterator;
    const auto cached = [](const std::string& name) {
      return absl::StrContains(name, "shoal-tensors");
    };
    Holdings holdings;
    for (const auto& entry : Listing("/proc/self/task")) {
      std::string name;
      std::ifstream(entry.path() / "comm") >> name;
      holdings.threads += name != "shoal-allocator";
    }
    for (const auto& entry : Listing("/proc/self/fd")) {
      std::error_code closed;
      holdings.descriptors += !cached(std::filesystem::read_symlink(entry, closed));
    }
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      holdings.mappings += absl::StrContains(line, "memfd:") && !cached(line);
    }
    return holdings;
  }

  bool operator==(const Holdings&) const = default;

  int64_t descriptors = 0;
  int64_t threads = 0;
  int64_t mappings = 0;
};

// One rank's life in a group that shrinks until all of the doomed are dead. Returns a digest of the
// groups that it was in.
uint64_t SurviveKills(std::unique_ptr<ProcessGroup> group, Round round, Totals& totals) {
  const int own = group->rank();
  Dice dice(round.seed * 64 + own);
  uint64_t history = 0;
  while (true) {
    const std::vector<int> members = group->global_ranks();
    for (const int member : members) history = MixBits(history + member + 1);
    const auto next = std::ranges::find_first_of(round.doomed, members);
    round.victim.reset();
    if (next != round.doomed.end())
      round.victim = std::ranges::find(members, *next) - members.begin();
    round.seed = MixBits(round.seed);
    round.bursts = 1 + round.seed % 4;
    Soaker(*group, round).Run(totals);
    if (!round.victim) return history;

    // So that it dies at any point of the shrink, or soon after.
    if (std::ranges::count(round.doomed, own) > 0 && dice.OneIn(3)) {
      DieAfter(dice.Below(1U << (19 + dice.Below(7))));
    }
    const Failure failure = Failure::Of(group->failure()).value_or(Failure());
    auto successor = group->Shrink(failure.ranks);
    // The kernel can mark a killed rank as dead a moment before its last thread stops.
    if (!successor.ok() && std::ranges::count(round.doomed, own) > 0) {
      std::this_thread::sleep_for(std::chrono::seconds(1));
    }
    EXPECT_OK(successor);
    if (!successor.ok()) return 0;
    group = *std::move(successor);
  }
}

TEST(Soak, SurvivorsAgreeAndGoOn) {
  constexpr int kMostRanks = 8;
  auto& totals = MakeShared<Totals>();
  auto& histories = MakeShared<std::array<uint64_t, kMostRanks>>();
  const uint64_t first = Setting("SOAK_SEED", 1);
  const uint64_t least_kills = Setting("SOAK_KILLS", 40);
  uint64_t seed = first;
  uint64_t kills = 0;
  uint64_t kills_across_machines = 0;
  for (; kills < least_kills; ++seed) {
    Dice dice(~seed);
    Round round(seed);
    round.cut = false;
    round.size = 3 + static_cast<int>(dice.Below(kMostRanks - 2));
    round.placing = Placing::OneMachine(round.size);
    const bool several = seed % 4 == 0;
    if (several) {
      auto& machines = round.placing.overrides.machines;
      machines[0].resize(1 + dice.Below(round.size - 1));
      for (int rank = machines[0].size(); rank < round.size; ++rank) machines.push_back({rank});
      round.placing.network = ConnectGloo;
    }
    std::vector<int> survivors(round.size);
    std::iota(survivors.begin(), survivors.end(), 0);
    while (survivors.size() > 2) {
      const auto victim = survivors.begin() + dice.Below(survivors.size());
      round.doomed.push_back(*victim);
      survivors.erase(victim);
    }

    const auto run = [&, path = FreshPath()](int rank) {
      ASSERT_OK(ipc::OwnAddress());  // The endpoint stays.
      const Holdings before = Holdings::OfThisProcess();
      std::unique_ptr<ProcessGroup> group = JoinGroup(path, rank, round.placing);
      ASSERT_NE(group, nullptr);
      histories[rank] = SurviveKills(std::move(group), round, totals);
      // A Gloo that was connecting to a rank that died keeps a thread and sockets until its
      // timeout.
      if (several) EXPECT_EQ(Holdings::OfThisProcess().mappings, before.mappings);
      const Deadline deadline = Deadline::After(kTestTimeout);
      while (!several && Holdings::OfThisProcess() != before) {  // A joined thread ends slowly.
        ASSERT_FALSE(deadline.Expired()) << "a descriptor, a thread or memory has leaked";
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    };
    RunProcesses(round.size, run, {round.doomed.begin(), round.doomed.end()});
    EXPECT_EQ(histories[survivors[0]], histories[survivors[1]]);
    ASSERT_FALSE(HasFailure()) << "Repeat it with: make soak SEED=" << seed << " ROUNDS=0 KILLS=1";
    kills += round.doomed.size();
    kills_across_machines += several ? round.doomed.size() : 0;
  }
  std::puts(absl::StrCat(seed - first, " shrinking groups from seed ", first, ": ", kills,
                         " kills (", kills_across_machines, " on several machines), ",
                         totals.collectives.load(), " collectives")
                .c_str());
}

#endif

}  // namespace
}  // namespace shoal::testing
