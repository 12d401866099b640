#include "collectives/net/connect.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/failure.h"
#include "base/interrupt.h"
#include "base/poll.h"
#include "base/status.h"
#include "base/thread.h"
#include "base/wire.h"
#include "collectives/gloo/address_book.h"
#include "collectives/net/control_handshake.h"

namespace shoal::net {
namespace {

// For the key that only explains why joining has failed.
constexpr Duration kStoreTimeout = std::chrono::seconds(2);

// Several networks as one. The messages of each peer and tag take turns on them, which both ends
// count alike.
class StripedNetwork final : public Network {
 public:
  explicit StripedNetwork(std::vector<std::unique_ptr<Network>> networks)
      : networks_(std::move(networks)) {}

  absl::StatusOr<std::unique_ptr<Request>> Send(int peer, int tag,
                                                absl::Span<std::byte> data) override {
    return Next(/*sends=*/true, peer, tag).Send(peer, tag, data);
  }

  absl::StatusOr<std::unique_ptr<Request>> Receive(int peer, int tag,
                                                   absl::Span<std::byte> data) override {
    return Next(/*sends=*/false, peer, tag).Receive(peer, tag, data);
  }

 private:
  Network& Next(bool sends, int peer, int tag) {
    const std::lock_guard lock(mutex_);
    return *networks_[counts_[{sends, peer, tag}]++ % networks_.size()];
  }

  const std::vector<std::unique_ptr<Network>> networks_;
  std::mutex mutex_;
  std::map<std::tuple<bool, int, int>, size_t> counts_;
};

// Gloo's thread spins while another thread is posting on the same connection. If it has taken that
// thread's core to do so, it spins for a whole time slice. So the thread that starts it runs under
// SCHED_BATCH, which has the same share of a core, but does not preempt on waking.
void UseBatchScheduling() {
  const sched_param none = {};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &none);
}

absl::Status WithRemedy(const absl::Status& error) {
  return {error.code(), absl::StrCat(error.message(),
                                     "\nSet GLOO_SOCKET_IFNAME to an interface that the other "
                                     "machines can reach")};
}

}  // namespace

Connector::Connector(Store& store, Rendezvous& rendezvous, const Topology& topology)
    : store_(store),
      rendezvous_(rendezvous),
      topology_(topology),
      prefix_(absl::StrCat("shoal/", rendezvous.run().ToHex(), "/network/")),
      // All ranks are here by now.
      timeout_(std::min<Duration>(
          rendezvous.timeout(),
          std::chrono::seconds(30) + topology.size() * std::chrono::milliseconds(100))) {
  if (const char* names = std::getenv("GLOO_SOCKET_IFNAME")) {
    interfaces_ = absl::StrSplit(names, ',', absl::SkipEmpty());
  }
  if (interfaces_.empty()) interfaces_.emplace_back();
}

absl::StatusOr<std::unique_ptr<ControlConnections>> Connector::ConnectControl() {
  const RankNames& names = rendezvous_.names();
  absl::StatusOr<ControlListener> listener = ControlListener::Open(interfaces_[0]);
  absl::StatusOr<std::string> own = "";
  if (listener.ok()) {
    own = Encode(listener->address, interfaces_.size());
  } else {
    own = WithRemedy(listener.status());
  }
  SHOAL_ASSIGN_OR_RETURN(const std::vector<std::string> answers, rendezvous_.AllGather(own));
  std::vector<ControlAddress> addresses(answers.size());
  for (int rank = 0; rank < topology_.size(); ++rank) {
    size_t interfaces = 0;
    if (!Decode(answers[rank], addresses[rank], interfaces) || interfaces == 0) {
      return absl::DataLossError(names[rank] + " wrote a damaged message");
    }
    interfaces_.resize(std::min(interfaces, interfaces_.size()));
  }

  const auto check = [&] {
    SHOAL_RETURN_IF_ERROR(PeersError());
    return CheckInterrupt();
  };
  // Before any connection closes, so that no peer takes this rank for dead.
  const auto give_up = [&](absl::Status error) {
    if (!absl::IsCancelled(error)) SHOAL_RETURN_IF_ERROR(PeersError());
    if (!Failure::Of(error)) {
      error = Failure{.kind = absl::IsCancelled(error) ? Failure::Kind::kInterrupted
                                                       : Failure::Kind::kAborted,
                      .ranks = names.Global({topology_.rank()}),
                      .text = absl::StrCat(names[topology_.rank()], ": ", error.message())}
                  .ToStatus(error.code());
    }
    store_.SetWithin(prefix_ + "error", EncodeError(error), kStoreTimeout).IgnoreError();
    return error;
  };
  SHOAL_ASSIGN_OR_RETURN(auto sockets, ShakeHands(*listener, std::move(addresses), topology_, names,
                                                  timeout_, check, give_up));
  return std::make_unique<ControlConnections>(std::move(sockets));
}

absl::Status Connector::PeersError() {
  const auto error = store_.FindWithin(prefix_ + "error", kStoreTimeout);
  // The store of a shrink says Aborted when the survivors have changed.
  if (absl::IsCancelled(error.status()) || absl::IsAborted(error.status())) return error.status();
  // A store that fails has died with its host, which the connections will show.
  return error.value_or(std::nullopt) ? DecodeError(**error) : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Network>> Connector::ConnectNetwork(
    NetworkFactory connect, absl::FunctionRef<absl::Status()> check) {
  std::vector<std::unique_ptr<Network>> networks;
  for (size_t index = 0; index < interfaces_.size(); ++index) {
    SHOAL_ASSIGN_OR_RETURN(networks.emplace_back(), ConnectInterface(connect, index, check));
  }
  if (networks.size() == 1) return std::move(networks[0]);
  return std::make_unique<StripedNetwork>(std::move(networks));
}

absl::StatusOr<std::unique_ptr<Network>> Connector::ConnectInterface(
    NetworkFactory connect, size_t index, absl::FunctionRef<absl::Status()> check) {
  using Result = absl::StatusOr<std::unique_ptr<Network>>;
  const auto addresses = std::make_shared<AddressBook>(interfaces_[index]);
  const auto begun_key = [&](int rank) { return absl::StrCat(prefix_, index, "/begun/", rank); };
  addresses->Set(absl::StrCat("begun/", topology_.rank()), "1");
  const auto promise = std::make_shared<std::promise<Result>>();
  std::future<Result> future = promise->get_future();
  SHOAL_ASSIGN_OR_RETURN(std::thread thread,
                         StartThread("shoal-connect", [=, rank = topology_.rank(),
                                                       size = topology_.size(), limit = timeout_] {
                           UseBatchScheduling();
                           promise->set_value(connect(addresses, rank, size, limit));
                         }));
  const auto ends_within = [&](Duration limit) {
    return future.wait_for(limit) == std::future_status::ready;
  };

  const Deadline deadline = Deadline::After(timeout_);
  bool ended = false;
  const auto serve = [&]() -> absl::StatusOr<bool> {
    ended = ends_within(Duration::zero());  // First, so that its last keys are written.
    SHOAL_ASSIGN_OR_RETURN(
        const bool served,
        addresses->Synchronize(store_, absl::StrCat(prefix_, index, "/"), timeout_));
    if (!ended) SHOAL_RETURN_IF_ERROR(check());
    return ended || served;
  };
  absl::StatusOr<bool> in_time = true;
  while (!ended && in_time.value_or(false)) in_time = PollUntil(deadline, serve);
  addresses->Close();  // Which ends Gloo's wait for an address, but not one for a connection.
  ends_within(10 * kWatchInterval) ? thread.join() : thread.detach();
  if (!in_time.ok()) {
    if (!absl::IsUnavailable(in_time.status())) return in_time.status();
  } else if (!ended) {
    // Gloo does not say for whom it waits: those that have not begun, or else any of the others.
    std::vector<int> others;
    std::vector<int> late;
    for (int rank = 0; rank < topology_.size(); ++rank) {
      if (rank == topology_.rank()) continue;
      others.push_back(rank);
      if (!store_.FindWithin(begun_key(rank), kStoreTimeout).value_or("")) late.push_back(rank);
    }
    return TimeoutError(rendezvous_.names(), late.empty() ? others : late, timeout_,
                        "connect through Gloo", "",
                        "Set GLOO_SOCKET_IFNAME to an interface that all machines can reach");
  }
  Result network = in_time.ok() ? future.get() : in_time.status();
  if (network.ok()) return network;

  // Gloo, or the store, may have seen a peer's end before the control connection has.
  SHOAL_RETURN_IF_ERROR(
      PollUntil(Deadline::After(50 * kWatchInterval), [&]() -> absl::StatusOr<bool> {
        SHOAL_RETURN_IF_ERROR(check());
        return false;
      }).status());
  return WithRemedy(Annotate("can't connect through Gloo", network.status()));
}

}  // namespace shoal::net
