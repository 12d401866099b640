#include <cstddef>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/unique_fd.h"
#include "base/version.h"
#include "base/wire.h"
#include "collectives/group/core_share.h"
#include "collectives/group/group_segment.h"
#include "collectives/messages/channel.h"
#include "collectives/net/control_handshake.h"
#include "collectives/topology.h"
#include "rendezvous/file_store.h"
#include "tests/cc/groups.h"

namespace shoal::testing {
namespace {

#define FIELD(type, name) " " #name "@", offsetof(type, name)
#define TYPE(type) "\n" #type " ", sizeof(type), ":"

// Ranks of two versions must never read each other's memory or frames. If this fails, raise
// kProtocolVersion, and then change the text.
TEST(Layout, BelongsToTheProtocolVersion) {
  using namespace shm;  // NOLINT(google-build-using-namespace)
  using net::ControlAddress;
  const Layout layout(3);
  const std::string text = absl::StrCat(
      "protocol ", kProtocolVersion, TYPE(GroupHeader), FIELD(GroupHeader, step_events),
      TYPE(RankHeader), FIELD(RankHeader, left), FIELD(RankHeader, cpu),
      FIELD(RankHeader, exit_notice), FIELD(RankHeader, message_event),
      FIELD(RankHeader, active_peers), FIELD(RankHeader, spares_taken),
      FIELD(RankHeader, failure_size), FIELD(RankHeader, failure), TYPE(Slot), FIELD(Slot, head),
      FIELD(Slot, factor), FIELD(Slot, extents), FIELD(Slot, data), TYPE(Signature),
      FIELD(Signature, dtype), FIELD(Signature, op), FIELD(Signature, flags),
      FIELD(Signature, root), FIELD(Signature, longest), FIELD(Signature, balance), TYPE(Extents),
      FIELD(Extents, output), FIELD(Extents, shared_list), TYPE(RingState), FIELD(RingState, spare),
      FIELD(RingState, frames_read), FIELD(RingState, bytes_read), TYPE(Frame), FIELD(Frame, bytes),
      FIELD(Frame, id), FIELD(Frame, type), FIELD(Frame, dtype), FIELD(Frame, length),
      FIELD(Frame, sequence), TYPE(ControlAddress), FIELD(ControlAddress, size),
      FIELD(ControlAddress, storage), "\n3 ranks: ", layout.SlotAt(1, 1), " ",
      layout.RingStateAt(1, 2), " ", layout.RingAt(1, 2), " ", layout.total_bytes(),
      "\ncounts: ", kOperationCount, " ", kDTypeCount, " ", kReduceOpCount, " ",
      static_cast<int>(Frame::Type::kArrived), " ", kEagerBytes);
  EXPECT_EQ(text, R"(protocol 9
GroupHeader 384: step_events@128
RankHeader 7552: left@16 cpu@20 exit_notice@24 message_event@128 active_peers@136 spares_taken@168 failure_size@256 failure@260
Slot 1048960: head@8 factor@64 extents@128 data@384
Signature 24: dtype@1 op@2 flags@3 root@4 longest@8 balance@16
Extents 136: output@64 shared_list@128
RingState 256: spare@4 frames_read@128 bytes_read@136
Frame 32: bytes@8 id@16 type@24 dtype@25 length@26 sequence@28
ControlAddress 56: size@16 storage@24
3 ranks: 4755968 3702656 6860800 11993088
counts: 11 21 9 10 65536)");
}

TEST(CoreShare, DividesEachCoreAmongTheRanksThatMayUseIt) {
  const auto own_cores = [](const std::vector<CpuAllowance>& ranks) {
    std::vector<shm::CoreShare::Claim> claims(ranks.size());
    for (size_t rank = 0; rank < ranks.size(); ++rank) claims[rank].cpus = ranks[rank];
    const shm::CoreShare share(claims, 0);
    return share.oversubscribed() ? 0 : share.own_cores();
  };
  EXPECT_EQ(own_cores({{{0x3f}}, {{0x3f}}, {{0x3f}}}), 2);
  EXPECT_EQ(own_cores({{{0x0f}}, {{0xf0}}}), 4);
  EXPECT_EQ(own_cores({{{0x0f}}, {{0xfc}}}), 3);
  EXPECT_EQ(own_cores({{{0x0f}}, {{0xf0}, 5}}), 2);
  EXPECT_EQ(own_cores({{{0x03}}, {{0x03}}, {{0x03}}}), 0);
}

TEST(CoreShare, PairInALargerJobKnowsThatTheCoresAreTaken) {
  using Claim = shm::CoreShare::Claim;
  const Claim roomy = {{{0xff}}};
  const auto pair = [&] {
    const Claim own = {roomy.cpus, Claim::OfThisProcess().cores_in_other_groups};
    return shm::CoreShare({own, roomy}, 0);
  };
  {
    const shm::CoreShare world(std::vector(4, roomy), 0);
    EXPECT_EQ(pair().own_cores(), 2);
    const shm::CoreShare larger(std::vector(9, roomy), 0);
    EXPECT_TRUE(pair().oversubscribed());
  }
  EXPECT_EQ(pair().own_cores(), 4);
}

TEST(Failure, SurvivesAnnotationAndTheWire) {
  const absl::Status status =
      Annotate("here", Failure{Failure::Kind::kLeft, {3, 70'000}, 9, "gone"}.ToStatus());
  const std::optional<Failure> copy = Failure::Of(DecodeError(EncodeError(status)));
  ASSERT_TRUE(copy);
  EXPECT_STREQ(NameOf(copy->kind), "left");
  EXPECT_EQ(copy->ranks, std::vector({3, 70'000}));
  EXPECT_EQ(copy->call, 9);
  EXPECT_EQ(copy->text, "here: gone");
  EXPECT_TRUE(absl::IsUnavailable(DecodeError(EncodeError(status))));

  const absl::Status large =
      Failure{Failure::Kind::kDied, std::vector<int>(999), 1, std::string(999, 'x')}.ToStatus();
  EXPECT_EQ(EncodeError(large, 200).size(), 200);
  EXPECT_EQ(Failure::Of(DecodeError(EncodeError(large, 200)))->kind, Failure::Kind::kDied);
  EXPECT_FALSE(DecodeError("").ok());
  EXPECT_FALSE(Failure::Of(absl::InvalidArgumentError("no failure of a group")));
}

// A process that is being torn down still holds its record locks, as this one does.
TEST(GroupSegment, DeathShowsAsSoonAsTheThreadOfItsExitNoticeHasEnded) {
  RunProcesses(2, [path = FreshPath()](int rank) {
    const auto store = FileStore::Open(path, 2).value();
    const auto rendezvous = Rendezvous::Join(*store, rank, RankNames(2), "", kTestTimeout).value();
    const auto segment = shm::GroupSegment::Create(*rendezvous, {0, 1}).value();
    for (const bool in_good_order : {true, false}) {
      if (rank == 1) {
        std::thread([&] {
          auto notice = std::make_unique<shm::GroupSegment::ExitNotice>(*segment);
          if (!in_good_order) std::ignore = notice.release();
        }).join();
      }
      ASSERT_OK(rendezvous->AllGather(""));
      if (rank == 0) EXPECT_EQ(segment->Alive(1), in_good_order);
      ASSERT_OK(rendezvous->AllGather(""));
    }
  });
}

TEST(ControlHandshake, DropsWhoeverLacksTheTokenAndIsNotHeldUp) {
  std::array listeners = {net::ControlListener::Open("lo").value(),
                          net::ControlListener::Open("lo").value()};
  const std::vector addresses = {listeners[0].address, listeners[1].address};
  // One says nothing, and one claims to be rank 1 with the wrong token.
  std::vector<UniqueFd> strangers;
  for (const std::string& hello : {std::string(), Encode(Token::Random(), 1)}) {
    net::ControlAddress& address = listeners[0].address;
    const int fd = strangers.emplace_back(socket(address.get()->sa_family, SOCK_STREAM, 0)).get();
    ASSERT_EQ(connect(fd, address.get(), address.size), 0);
    ASSERT_EQ(send(fd, hello.data(), hello.size(), 0), hello.size());
  }
  std::array<std::vector<UninheritedFd>, 2> sockets;
  RunThreads(2, [&](int rank) {
    sockets[rank] = net::ShakeHands(listeners[rank], addresses, Topology({{0}, {1}}, rank),
                                    RankNames(2), kTestTimeout, absl::OkStatus)
                        .value();
  });
  char byte = 'x';
  for (const UniqueFd& stranger : strangers) EXPECT_LE(recv(stranger.get(), &byte, 1, 0), 0);
  ASSERT_EQ(send(sockets[1][0].get(), "!", 1, 0), 1);
  while (recv(sockets[0][1].get(), &byte, 1, 0) < 0) std::this_thread::yield();
  EXPECT_EQ(byte, '!');
}

TEST(ControlHandshake, NamesARankThatDiedBeforeItConnected) {
  for (const int rank : {0, 1}) {
    std::array listeners = {net::ControlListener::Open("lo").value(),
                            net::ControlListener::Open("lo").value()};
    listeners[1 - rank].socket = {};
    EXPECT_THAT(
        net::ShakeHands(listeners[rank], {listeners[0].address, listeners[1].address},
                        Topology({{0}, {1}}, rank), RankNames(2), kTestTimeout, absl::OkStatus)
            .status(),
        IsFailure(Failure::Kind::kDied, {1 - rank}));
  }
}

}  // namespace
}  // namespace shoal::testing
