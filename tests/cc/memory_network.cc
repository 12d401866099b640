#include "tests/cc/memory_network.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>

#include "base/status.h"
#include "base/token.h"
#include "collectives/gloo/address_book.h"

namespace shoal::testing {
namespace {

struct Posting {
  bool sends;
  int source;
  int destination;
  int tag;
  absl::Span<std::byte> data;
  bool ended = false;
  bool woken = false;

  bool SameLine(const Posting& other) const {
    return source == other.source && destination == other.destination && tag == other.tag;
  }
};

// All ranks of one network.
struct Switch {
  Switch() : thread([this] { Serve(); }) {}

  ~Switch() {
    {
      const std::lock_guard lock(mutex);
      stopping = true;
    }
    changed.notify_all();
    thread.join();
  }

  void Serve() {
    std::minstd_rand random;
    std::unique_lock lock(mutex);
    while (!stopping) {
      if (!MoveOne()) {
        changed.wait(lock);
      } else if (random() % 16 == 0) {
        lock.unlock();
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
        lock.lock();
      }
    }
  }

  bool MoveOne() {
    for (Posting* send : postings) {
      if (!send->sends || cut.contains(send->source) || cut.contains(send->destination)) continue;
      const auto found = std::ranges::find_if(
          postings, [&](const Posting* other) { return !other->sends && other->SameLine(*send); });
      if (found == postings.end()) continue;
      Posting* const receive = *found;
      if (send->data.size() > receive->data.size()) std::abort();  // As Gloo would.
      std::ranges::copy(send->data, receive->data.begin());
      send->ended = receive->ended = true;
      postings.remove_if([](const Posting* posting) { return posting->ended; });
      changed.notify_all();
      return true;
    }
    return false;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::list<Posting*> postings;  // In order.
  std::set<int> cut;
  std::set<int> closed;
  bool stopping = false;
  std::thread thread;
};

class MemoryRequest final : public Network::Request {
 public:
  MemoryRequest(Switch& hub, Posting posting) : hub_(hub), posting_(posting) {
    const std::lock_guard lock(hub_.mutex);
    hub_.postings.push_back(&posting_);
    hub_.changed.notify_all();
  }

  // The line is of no more use, or the next posting would take this one's place.
  ~MemoryRequest() override {
    const std::lock_guard lock(hub_.mutex);
    if (hub_.postings.remove(&posting_) > 0 && posting_.sends) hub_.cut.insert(posting_.source);
  }

  absl::StatusOr<bool> Wait() override {
    const int peer = posting_.sends ? posting_.destination : posting_.source;
    std::unique_lock lock(hub_.mutex);
    hub_.changed.wait(
        lock, [&] { return posting_.ended || posting_.woken || hub_.closed.contains(peer); });
    if (std::exchange(posting_.woken, false)) return false;
    if (posting_.ended) return true;
    return absl::UnavailableError("the peer has closed the connection");
  }

  void Wake() override {
    const std::lock_guard lock(hub_.mutex);
    posting_.woken = true;
    hub_.changed.notify_all();
  }

 private:
  Switch& hub_;
  Posting posting_;
};

class MemoryNetwork final : public Network {
 public:
  MemoryNetwork(std::shared_ptr<Switch> hub, int rank) : hub_(std::move(hub)), rank_(rank) {}

  ~MemoryNetwork() override {
    const std::lock_guard lock(hub_->mutex);
    hub_->closed.insert(rank_);
    hub_->changed.notify_all();
  }

  absl::StatusOr<std::unique_ptr<Request>> Send(int peer, int tag,
                                                absl::Span<std::byte> data) override {
    return std::make_unique<MemoryRequest>(*hub_, Posting{true, rank_, peer, tag, data});
  }

  absl::StatusOr<std::unique_ptr<Request>> Receive(int peer, int tag,
                                                   absl::Span<std::byte> data) override {
    return std::make_unique<MemoryRequest>(*hub_, Posting{false, peer, rank_, tag, data});
  }

 private:
  const std::shared_ptr<Switch> hub_;
  const int rank_;
};

std::mutex switches_mutex;
std::map<std::string, std::weak_ptr<Switch>> switches;

}  // namespace

absl::StatusOr<std::unique_ptr<Network>> ConnectInMemory(
    const std::shared_ptr<AddressBook>& addresses, int rank, int /*size*/, Duration /*timeout*/) {
  if (rank == 0) addresses->Set("switch", Token::Random().ToHex());
  SHOAL_ASSIGN_OR_RETURN(const std::string name, addresses->Get("switch"));
  const std::lock_guard lock(switches_mutex);
  std::shared_ptr<Switch> hub = switches[name].lock();
  if (hub == nullptr) switches[name] = hub = std::make_shared<Switch>();
  return std::make_unique<MemoryNetwork>(std::move(hub), rank);
}

void CutOff(int rank) {
  const std::lock_guard lock(switches_mutex);
  for (const auto& [name, entry] : switches) {
    if (const std::shared_ptr<Switch> hub = entry.lock()) {
      const std::lock_guard hub_lock(hub->mutex);
      hub->cut.insert(rank);
    }
  }
}

}  // namespace shoal::testing
