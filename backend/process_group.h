// Shoal's C++ API.
//
//   auto store = shoal::FileStore::Open(path, size);
//   auto group = shoal::ProcessGroup::Create(**store, rank, size);
//   std::vector<float> values = ...;
//   absl::Status status = (*group)->Run(shoal::AllReduce(values));

#ifndef SHOAL_BACKEND_PROCESS_GROUP_H_
#define SHOAL_BACKEND_PROCESS_GROUP_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "backend/traffic.h"
#include "backend/work.h"
#include "base/deadline.h"
#include "base/failure.h"
#include "base/fork.h"
#include "collectives/collective.h"
#include "collectives/gloo/network.h"
#include "collectives/transfer.h"
#include "rendezvous/store.h"

namespace shoal {

class GroupContext;
class Reservation;
class Shrinker;
struct JoinOverrides;

struct GroupOptions {
  // The longest wait for a peer, in joining and in each call. It starts anew when data moves.
  Duration timeout = std::chrono::minutes(30);

  // For a subgroup: each member's rank in the whole job, by which errors then name it.
  std::vector<int> global_ranks;

  // For ranks that share no memory: ConnectGloo, from //collectives/gloo:gloo_network. A group on
  // one machine never calls it.
  NetworkFactory network = nullptr;
};

struct ReceiveOptions {
  // Also accepts a message of fewer bytes, and leaves the rest of the buffer as it is. The dtypes
  // may then differ if one is int8, uint8 or bytes, or if the message is empty.
  bool allow_shorter = false;
};

// Who enforces the timeout of a monitored barrier. The other ranks wait for the group's timeout.
enum class BarrierMonitor : uint8_t { kEveryRank, kRankZero };

// One rank's membership of a group. Thread-safe.
//
// Collectives run in the order issued, after the earlier work of the issuing thread's current
// stream, and all ranks must issue the same ones. A death, a timeout, a disagreement or an abort
// fails the group on every rank: pending and later calls return an error that names the cause,
// and from which Failure::Of gets it as a value.
// Arguments that are bad on every rank give InvalidArgument, and the group goes on. In a forked
// child every call fails, and destroying the group is harmless.
class ProcessGroup {
 public:
  // Returns when all `size` ranks have joined. `store` is not used after that.
  static absl::StatusOr<std::unique_ptr<ProcessGroup>> Create(Store& store, int rank, int size,
                                                              const GroupOptions& options = {});

  // For Shoal's own tests. Programs take the addresses of these methods, so none gains an overload.
  static absl::StatusOr<std::unique_ptr<ProcessGroup>> CreateWith(Store& store, int rank, int size,
                                                                  const GroupOptions& options,
                                                                  const JoinOverrides& overrides);

  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;

  // Shutdown, with two seconds for pending work.
  ~ProcessGroup();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Each member's rank in the whole job: see GroupOptions::global_ranks.
  std::vector<int> global_ranks() const;

  // Returns when this rank's output is complete and its buffers are its own again. While peers
  // keep up, this allocates nothing and makes no system call, but for yielding the core if ranks
  // outnumber their cores.
  absl::Status Run(const Collective& collective);

  // The same without waiting. Lists of buffers are copied, and Shoal's own blocks are retained.
  Work Start(const Collective& collective);

  // A batch makes any number of collectives through its argument, with none of another thread's
  // in between, and may prepare each from the last one's results. It must not throw, or call the
  // group. If it returns an error of its own, the group fails.
  using Runner = absl::FunctionRef<absl::Status(const Collective&)>;
  absl::Status RunBatch(absl::FunctionRef<absl::Status(Runner)> batch);
  Work StartBatch(std::function<absl::Status(Runner)> batch);

  // Messages progress apart from collectives. They match by source and tag, in order within a
  // pair and tag, and both sides must pass the same dtype and count. A send of up to 64 KiB ends
  // without its receive. The timeout starts when Wait() or OnDone is called on the Work.
  Work Send(Buffer buffer, int destination, int tag = 0);
  Work Receive(Buffer buffer, int source, int tag = 0);  // `source` may be kAnySource.
  Work ReceiveWith(Buffer buffer, int source, int tag, ReceiveOptions options);

  // A barrier, apart from the order of collectives, that fails the group unless all ranks arrive
  // within `timeout`. The ranks that did not are named in the error, and put in `late`.
  absl::Status MonitoredBarrier(Duration timeout, std::vector<int>* late = nullptr);
  absl::Status MonitoredBarrierWith(Duration timeout, std::vector<int>* late,
                                    BarrierMonitor monitor);

  // Forms the group's one successor, without the `excluded` ranks and without any that have died
  // or left, and then shuts this group down, which fails any pending work. It needs no store, and
  // the group may have failed. Every other rank must call it, within the timeout. A rank that
  // another has excluded gets an error. After a timeout it may be called again, to exclude the late
  // ranks too. `excluded` holds global ranks, as a Failure does, and survivors keep theirs and
  // their order.
  absl::StatusOr<std::unique_ptr<ProcessGroup>> Shrink(absl::Span<const int> excluded);

  // For Shoal's own adapters: adds the position that a collective issued now would get.
  void Reserve(Reservation& reservation);

  // Also for them. Not for a forked child.
  GroupContext& context() const;
  Engine& engine() const { return *engine_; }
  Shrinker& shrinker() const { return *shrinker_; }

  // What the group's failures call it from now on.
  void SetDescription(absl::string_view description);

  Duration timeout() const;
  void SetTimeout(Duration timeout);

  // Fails the group. Pending work ends promptly, on every rank.
  void Abort(absl::string_view reason = "aborted the group");

  // Lets pending collectives and sends end, for `grace` at most, cancels pending receives, and
  // leaves the group. With nothing pending, or after a failure, it needs no peer.
  void Shutdown(Duration grace = kForever);

  // Why calls fail, or OK.
  absl::Status failure() const;

  // How many collectives have begun.
  uint64_t calls() const;
  std::vector<Traffic> traffic() const;

 private:
  ProcessGroup(std::shared_ptr<Engine> engine, int rank, int size);

  std::shared_ptr<Engine> engine_;
  const int rank_;
  const int size_;
  const ProcessStamp stamp_;
  std::unique_ptr<Shrinker> shrinker_;
};

}  // namespace shoal

#endif  // SHOAL_BACKEND_PROCESS_GROUP_H_
