#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cfenv>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "base/settings.h"
#include "collectives/gloo/gloo_network.h"
#include "collectives/hierarchical/tuning.h"
#include "collectives/reduce/reduce.h"
#include "rendezvous/file_store.h"
#include "tests/cc/cases.h"
#include "tests/cc/conformance.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

using Machines = std::vector<std::vector<int>>;

Placing Across(const std::string& name, const Machines& machines, bool rank_order = false) {
  const hierarchical::Tuning tuning = {
      .block_bytes = 4096, .eager_bytes = 256, .rank_order = rank_order};
  return {name, {.machines = machines, .hierarchical_tuning = tuning}, ConnectGloo};
}

// The suite expects the bits of a sum in rank order. Partial sums give those where only the first
// machine has several ranks.
INSTANTIATE_TEST_SUITE_P(Hierarchical, CommunicatorTest,
                         ::testing::Values(Across("OneRank", {{0}}),
                                           Across("AllAlone", {{0}, {1}, {2}}),
                                           Across("ThreeAndTwoAlone", {{0, 1, 2}, {3}, {4}}),
                                           Across("Interleaved", {{0, 2, 3}, {1, 4}}, true)),
                         NameOfPlacing);

// One letter for each rank, which names its machine. `prepare` runs before the rank joins.
void Join(const std::string& placement, const std::function<void(int)>& prepare,
          const std::function<void(absl::StatusOr<std::unique_ptr<ProcessGroup>>&)>& body,
          NetworkFactory network = ConnectGloo, const std::set<int>& killed = {}) {
  const int size = placement.size();
  const auto run = [&, path = FreshPath()](int rank) {
    setenv("SHOAL_MACHINE", placement.substr(rank, 1).c_str(), 1);
    if (prepare) prepare(rank);
    const auto store = FileStore::Open(path, size);
    ASSERT_OK(store);
    auto group =
        ProcessGroup::Create(**store, rank, size, {.timeout = kTestTimeout, .network = network});
    body(group);
  };
  RunProcesses(size, run, killed);
}

void RunAcross(const std::string& placement, const std::function<void(ProcessGroup&)>& body,
               const std::set<int>& killed = {}) {
  const auto joined = [&](auto& group) {
    ASSERT_OK(group);
    body(**group);
  };
  Join(placement, {}, joined, ConnectGloo, killed);
}

// The same bytes everywhere. Floats are small multiples of 1/4, which any order combines exactly.
std::vector<std::byte> Operands(DType dtype, size_t count, int rank) {
  std::vector<std::byte> bytes(count * SizeOf(dtype));
  std::mt19937 random(rank);
  for (std::byte& byte : bytes) byte = std::byte(random() & (dtype == DType::kBool ? 1 : 0xff));
  const auto fill = [&](auto convert) {
    for (size_t at = 0; at < bytes.size(); at += sizeof convert(0)) {
      const auto value = convert((1 + random() % 7) * (random() % 2 ? 0.25F : -0.25F));
      std::memcpy(&bytes[at], &value, sizeof value);
    }
  };
  const auto bits = [](float value) { return std::bit_cast<uint32_t>(value); };
  using enum DType;
  if (dtype == kFloat32 || dtype == kComplex64) fill([](float v) { return v; });
  if (dtype == kFloat64 || dtype == kComplex128) fill([](float v) { return double{v}; });
  if (dtype == kBFloat16) fill([&](float v) { return static_cast<uint16_t>(bits(v) >> 16); });
  if (dtype == kFloat16) {
    fill([&](float v) {
      return static_cast<uint16_t>((bits(v) >> 16 & 0xc000) | (bits(v) >> 13 & 0x3fff));
    });
  }
  return bytes;
}

// What one machine would compute. The kernels have tests of their own.
std::vector<std::byte> OnOneMachine(const std::vector<std::vector<std::byte>>& operands,
                                    DType dtype, ReduceOp op, const std::vector<double>& factors) {
  std::vector<const std::byte*> sources;
  for (const auto& operand : operands) sources.push_back(operand.data());
  std::vector<std::byte> result(operands[0].size());
  FindReduceKernel(dtype, op)({sources.data(), factors.data(), sources.size(),
                               result.size() / SizeOf(dtype), result.data()});
  return result;
}

TEST(AcrossMachines, EveryDTypeAndOpGivesWhatOneMachineWould) {
  for (const std::string placement : {"ababa", "abcaa"}) {
    RunAcross(placement, [](ProcessGroup& group) {
      const std::vector<double> factors = {1, -2, 0.5, 3, 4};
      constexpr size_t kPart = 7;
      for (int d = 0; d < kDTypeCount; ++d) {
        const auto dtype = static_cast<DType>(d);
        std::vector<std::vector<std::byte>> operands;
        for (int rank = 0; rank < 5; ++rank) operands.push_back(Operands(dtype, 5 * kPart, rank));
        for (int o = 0; o < kReduceOpCount; ++o) {
          const Reduction how(static_cast<ReduceOp>(o), factors[group.rank()]);
          // A complex product's zeros have signs that depend on the order.
          const bool zeros = how.op == ReduceOp::kProduct && dtype > DType::kComplex32;
          if (FindReduceKernel(dtype, how.op) == nullptr) continue;
          SCOPED_TRACE(std::string(NameOf(dtype)) + " " + NameOf(how.op));
          const Buffer input(operands[group.rank()].data(), 5 * kPart, dtype);
          std::vector<std::byte> all(input.bytes());
          std::vector<std::byte> part(all.size() / 5);
          ASSERT_OK(group.Run(AllReduce(input, {all.data(), 5 * kPart, dtype}, how)));
          ASSERT_OK(group.Run(ReduceScatter(input, {part.data(), kPart, dtype}, how)));
          EXPECT_TRUE(std::equal(part.begin(), part.end(), &all[group.rank() * part.size()]));
          const auto plain = [&](const std::vector<std::byte>& result) {
            if (!zeros) return result;
            return OnOneMachine({result, std::vector<std::byte>(result.size())}, dtype,
                                ReduceOp::kSum, {});
          };
          EXPECT_EQ(plain(all), plain(OnOneMachine(operands, dtype, how.op, factors)));
        }
      }
    });
  }
}

// Two ranks give operands, and the others -0, so the order can't matter.
TEST(AcrossMachines, EveryHalfPrecisionValueRoundsAsOnOneMachine) {
  RunAcross("aaab", [](ProcessGroup& group) {
    std::vector<std::vector<std::byte>> operands(4, std::vector<std::byte>(2 << 18));
    for (uint32_t i = 0; i < 1 << 18; ++i) {
      const std::array<uint16_t, 4> codes = {static_cast<uint16_t>(i), 0x8000, 0x8000,
                                             static_cast<uint16_t>(i + (i >> 16) * 0x3c01)};
      for (int rank = 0; rank < 4; ++rank) std::memcpy(&operands[rank][2 * i], &codes[rank], 2);
    }
    std::fesetround(FE_UPWARD);
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAvg}) {
        std::vector<std::byte> own = operands[group.rank()];
        ASSERT_OK(group.Run(AllReduce({own.data(), 1 << 18, dtype}, op)));
        EXPECT_TRUE(own == OnOneMachine(operands, dtype, op, {})) << NameOf(dtype) << NameOf(op);
      }
    }
  });
}

TEST(AcrossMachines, ADeathAtAnyMomentOfAnyCallIsNamedByAll) {
  for (const Operation operation : kCollectives) {
    const int victim = static_cast<int>(operation) % 4;
    const auto body = [&](ProcessGroup& group) {
      const Case c({operation, 400'000, 1}, group.rank(), group.size());
      group.Run(Barrier()).IgnoreError();  // A slow rank may hear of the death here already.
      if (group.rank() == victim) {
        std::thread([] {
          std::this_thread::sleep_for(
              std::chrono::microseconds(50'000 + std::random_device()() % 9000));
          raise(SIGKILL);
        }).detach();
      }
      absl::Status status;
      while (status.ok()) status = group.Run(c.collective());
      EXPECT_THAT(status, FailsWith("rank " + std::to_string(victim) + " has died"));
    };
    RunAcross("abac", body, {victim});
  }
}

TEST(AcrossMachines, ARankThatLeftFailsOnlyTheCallsThatItMissed) {
  RunAcross("abab", [](ProcessGroup& group) {
    ASSERT_OK(group.Run(Barrier()));
    if (group.rank() == 3) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    int value = group.rank();
    const Work send = group.Send({&value, 1}, (group.rank() + 1) % 3);
    ASSERT_OK(send.Wait());
    ASSERT_OK(group.Receive({&value, 1}, kAnySource).Wait());
    EXPECT_EQ(value, (group.rank() + 2) % 3);
    // Nobody fails the group until all three have their message.
    for (const int peer : {0, 1, 2}) group.Send({}, peer, 1).Wait().IgnoreError();
    for (const int peer : {0, 1, 2}) group.Receive({}, peer, 1).Wait().IgnoreError();
    EXPECT_THAT(group.Run(Barrier()), FailsWith("rank 3 has exited"));
  });
}

TEST(AcrossMachines, NeighboursMessagesGoThroughSharedMemory) {
  RunAcross("aab", [](ProcessGroup& group) {
    std::vector<int> message(100'000);
    for (const int peer : {1, 2}) {
      if (group.rank() == 0) ASSERT_OK(group.Send(message, peer).Wait());
      if (group.rank() == peer) ASSERT_OK(group.Receive(message, 0).Wait());
    }
    if (group.rank() == 0) return;
    EXPECT_EQ(group.traffic().at(0).route, group.rank() == 1 ? Route::kStaged : Route::kGloo);
  });
}

TEST(AcrossMachines, ARankThatDiesWhileGlooConnectsIsNamed) {
  // Before it has published its address, and after: then Gloo waits for its connection.
  const NetworkFactory at_once = [](auto& addresses, int rank, int size, Duration timeout) {
    if (rank == 1) raise(SIGKILL);
    return ConnectGloo(addresses, rank, size, timeout);
  };
  const NetworkFactory stuck = [](auto& addresses, int rank, int size, Duration timeout) {
    std::this_thread::sleep_for(rank == 1 ? std::chrono::milliseconds(50) : kTestTimeout);
    if (rank == 1) raise(SIGKILL);
    return ConnectGloo(addresses, rank, size, timeout);
  };
  for (const NetworkFactory network : {at_once, stuck}) {
    const auto body = [](auto& group) {
      EXPECT_THAT(group.status(), IsFailure(Failure::Kind::kDied, {1}));
    };
    Join("aba", {}, body, network, {1});
  }
}

TEST(Routing, OneMachineNeverConnects) {
  const NetworkFactory never = [](auto&, int, int,
                                  Duration) -> absl::StatusOr<std::unique_ptr<Network>> {
    return absl::InternalError("connected");
  };
  Join("aaa", {}, [](auto& group) { EXPECT_OK(group); }, never);
}

TEST(Routing, SeveralMachinesWithoutANetworkAreToldWhatToLink) {
  Join(
      "aba", {}, [](auto& group) { EXPECT_THAT(group.status(), FailsWith("ConnectGloo")); },
      nullptr);
}

void ExpectGlooAlone(absl::StatusOr<std::unique_ptr<ProcessGroup>>& group) {
  ASSERT_OK(group);
  int sum = 1;
  ASSERT_OK((*group)->Run(AllReduce({&sum, 1})));
  EXPECT_EQ(sum, 3);
  EXPECT_EQ((*group)->traffic().at(0).route, Route::kGloo);
}

void RefuseMemfd() {
  std::array<sock_filter, 4> filter = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_memfd_create, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program = {filter.size(), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(Routing, RanksThatCannotShareMemoryUseGlooAndSayWhyOnce) {
  ::testing::internal::CaptureStderr();
  Join("aaa", [](int rank) { rank == 1 ? RefuseMemfd() : void(); }, ExpectGlooAlone);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ::testing::MatchesRegex("shoal: rank 1 can't make shared memory[^\n]*Gloo[^\n]*\n"));
}

TEST(Routing, OneSettingForcesGlooAndAllRanksMustAgreeOnIt) {
  Join("aaa", [](int) { setenv("SHOAL_ROUTE", "Gloo", 1); }, ExpectGlooAlone);
  for (const char* value : {"gloo", "glue"}) {
    Join(
        "aa", [&](int rank) { setenv("SHOAL_ROUTE", rank == 1 ? value : "", 1); },
        [&](auto& group) { EXPECT_THAT(group.status(), FailsWith("SHOAL_ROUTE", value)); });
  }
}

TEST(Settings, TakeTheUsualSpellingsAndNameWhatIsWrong) {
  std::vector<std::string> unknown;
  for (const std::string on : {"1", "true", "ON", " Yes"}) {
    EXPECT_TRUE(Settings::Parse({"SHOAL_VERBOSE=" + on}, unknown)->verbose);
  }
  for (const std::string off : {"", "0", "False", "off", "NO"}) {
    EXPECT_FALSE(Settings::Parse({"SHOAL_VERBOSE=" + off}, unknown)->verbose);
  }
  EXPECT_THAT(Settings::Parse({"SHOAL_VERBOSE=2"}, unknown).status(),
              FailsWith("SHOAL_VERBOSE", "2"));
  EXPECT_OK(Settings::Parse({"SHOAL_PYTHON=p", "SHOAL_RUOTE=gloo", "PATH=/bin"}, unknown));
  EXPECT_THAT(unknown, ::testing::ElementsAre("SHOAL_RUOTE"));
}

}  // namespace
}  // namespace shoal::testing
