#ifndef SHOAL_BACKEND_ENGINE_H_
#define SHOAL_BACKEND_ENGINE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "backend/routing.h"
#include "backend/sequencer.h"
#include "backend/traffic.h"
#include "backend/work.h"
#include "base/callbacks.h"
#include "base/deadline.h"
#include "base/token.h"
#include "collectives/collective.h"
#include "collectives/communicator.h"
#include "rendezvous/rank_names.h"
#include "stream/event.h"

namespace shoal {

// A group's state, shared by its ProcessGroup and its Works: it numbers and orders the calls,
// hands them to the communicator, and ends them. Thread-safe. Never touched by a forked child.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  using Runner = absl::FunctionRef<absl::Status(const Collective&)>;

  Engine(Joined joined, int rank, RankNames names, Duration timeout);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // A Shutdown from a signal handler leaves cancelled tasks queued, and they use the members.
  ~Engine() { sequencer_.Stop(); }

  const Token& run() const { return run_; }
  bool on_one_machine() const { return on_one_machine_; }
  int rank() const { return rank_; }
  const RankNames& names() const { return names_; }
  Duration timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Duration timeout) { timeout_.store(timeout, std::memory_order_relaxed); }
  uint64_t calls() const { return calls_.load(std::memory_order_relaxed); }
  const TrafficCounter& traffic() const { return traffic_; }
  const CallbackQueue& callbacks() const { return callbacks_; }
  Sequencer& sequencer() { return sequencer_; }

  absl::Status Run(const Collective& collective);
  absl::Status Run(absl::FunctionRef<absl::Status(Runner)> batch);
  Work Start(std::function<absl::Status(Runner)> batch);
  Work Post(Operation operation, Buffer buffer, int peer, int64_t tag);

  // OK once `completion` is done, helping it along if it can. An interrupt fails the group.
  absl::Status Await(Completion& completion, Transfer* transfer, Duration timeout);

  // Says that somebody wants `transfer` soon, though no thread waits for it.
  void Hurry(const Transfer& transfer);

  // Fails the group with "<this rank>: <cause>".
  void Abort(const absl::Status& cause);
  absl::Status failure();
  absl::Status PresenceOf(int rank);

  // Lets pending work end until `deadline`, cancels the rest, and leaves the group.
  void Shutdown(Deadline deadline);

 private:
  template <typename Batch>
  absl::Status RunNowOrInTurn(const Batch& batch);

  // These need the turn.
  template <typename Batch>
  absl::Status RunBatch(const Batch& batch, const std::optional<Event>& earlier_work);
  absl::Status RunCollective(const Collective& collective);
  absl::Status Explain(const Call& call, uint64_t number, const absl::Status& error);

  absl::Status AwaitEvent(const Event& event);

  // Null once shut down.
  std::shared_ptr<Communicator> communicator();

  const Token run_;
  const bool on_one_machine_;
  const int rank_;
  const RankNames names_;
  std::atomic<Duration> timeout_;
  TrafficCounter traffic_;
  const CallbackQueue callbacks_;
  Sequencer sequencer_;

  // Changed only with both the turn and the mutex, so either is enough to read it.
  std::mutex mutex_;
  std::shared_ptr<Communicator> communicator_;

  // Changed only with the turn.
  std::atomic<uint64_t> calls_{0};
  absl::Status failed_call_;
};

// What a forked child gets from its parent's groups and works.
absl::Status InheritedGroupError();

}  // namespace shoal

#endif  // SHOAL_BACKEND_ENGINE_H_
