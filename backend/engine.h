#ifndef SHOAL_BACKEND_ENGINE_H_
#define SHOAL_BACKEND_ENGINE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "backend/routing.h"
#include "backend/sequencer.h"
#include "backend/traffic.h"
#include "backend/work.h"
#include "base/callbacks.h"
#include "base/deadline.h"
#include "collectives/collective.h"
#include "collectives/communicator.h"
#include "stream/event.h"

namespace shoal {

// A group's state, shared by its ProcessGroup and its Works: it numbers and orders the calls,
// hands them to the communicator or the progress engine, and ends them. Thread-safe. Never touched
// by a forked child.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  using Runner = absl::FunctionRef<absl::Status(const Collective&)>;

  // For messages that only describe one on a GPU. It is no user's tag, and is not counted.
  static constexpr int64_t kLabelTag = int64_t{2} << 32;

  explicit Engine(Joined joined);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // A Shutdown from a signal handler leaves cancelled tasks queued, and they use the members.
  ~Engine() { sequencer_.Stop(); }

  GroupContext& context() const { return *context_; }
  TrafficCounter& traffic() { return traffic_; }
  const CallbackQueue& callbacks() const { return callbacks_; }
  Sequencer& sequencer() { return sequencer_; }

  // Only within a batch. Calls that are made on it directly are neither numbered nor counted.
  Communicator& communicator() const { return *communicator_; }

  absl::Status Run(const Collective& collective);
  absl::Status Run(absl::FunctionRef<absl::Status(Runner)> batch);
  Work Start(std::function<absl::Status(Runner)> batch);
  Work Post(Operation operation, Buffer buffer, int peer, int64_t tag, bool allow_shorter = false);

  // OK once `completion` is done, helping it along if it can. An interrupt fails the group.
  absl::Status Await(Completion& completion, Transfer* transfer, Duration timeout);

  // Waits for a stream's earlier work, and returns its failure. Also ends if the group fails.
  absl::Status AwaitEvent(const Event& event, Duration timeout);

  // Says that somebody wants `transfer` soon, though no thread waits for it.
  void Hurry(const Transfer& transfer) { messages_->Hurry(transfer); }

  // GroupContext::Abort, which also lets calls that are queued behind a reservation end.
  void Abort(const absl::Status& cause);

  // The first step of Shutdown. Says whether the rest would have to wait for a peer.
  bool CancelReceivesAndLookForWork();

  // Lets pending work end until `deadline`, cancels the rest, and leaves the group.
  void Shutdown(Deadline deadline);

 private:
  template <typename Batch>
  absl::Status RunNowOrInTurn(const Batch& batch);

  // A call that is queued behind a reservation is not running, so it can't itself see that a peer
  // has failed the group. Whoever waits for it must look.
  void EndReservationsIfFailed();

  // These need the turn.
  template <typename Batch>
  absl::Status RunBatch(const Batch& batch, const std::optional<Event>& earlier_work);
  absl::Status RunCollective(const Collective& collective);
  absl::Status Explain(const Call& call, uint64_t number, const absl::Status& error);

  absl::Status FinishTransfers(Deadline deadline);

  const std::unique_ptr<GroupContext> context_;
  std::unique_ptr<Communicator> communicator_;  // Needs the turn. Null once this rank has left.
  const std::unique_ptr<ProgressEngine> messages_;
  const std::shared_ptr<Transfer> succeeded_ =  // Stands for any send that ends at once.
      std::make_shared<Transfer>(Operation::kSend, Buffer(), kAnySource, 0, false);
  std::atomic<bool> left_{false};
  TrafficCounter traffic_;
  const CallbackQueue callbacks_;
  Sequencer sequencer_;
  absl::Status failed_call_;  // Needs the turn.
};

// What a forked child gets from its parent's groups and works.
absl::Status InheritedGroupError();

}  // namespace shoal

#endif  // SHOAL_BACKEND_ENGINE_H_
