// Collectives and messages on host memory.
//
//   auto store = shoal::FileStore::Open(path, size).value();
//   auto group = shoal::ProcessGroup::Create(*store, rank, size).value();
//   std::vector<float> values = ...;
//   shoal::Status status = group->Run(shoal::AllReduce(values));

#ifndef SHOAL_PROCESS_GROUP_H_
#define SHOAL_PROCESS_GROUP_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "shoal/collective.h"
#include "shoal/status.h"
#include "shoal/store.h"

namespace SHOAL_API_NAMESPACE {

// A way to reach ranks on other machines.
struct Network;

// The system's Gloo, over TCP. It uses the interfaces named in GLOO_SOCKET_IFNAME, or else the
// address of this machine's host name. This function is in libshoal_gloo.so. Do not link that
// together with libtorch, which has a Gloo of its own.
const Network* GlooNetwork();

struct GroupOptions {
  // The longest wait for a peer, in joining and in each call. It starts anew when data moves.
  Duration timeout = std::chrono::minutes(30);

  // For a subgroup: each member's rank in the whole job, by which errors then name it.
  std::vector<int> global_ranks = {};

  // For ranks that share no memory: GlooNetwork(). A group on one machine does not use it.
  const Network* network = nullptr;
};

// As a receive's source: whichever rank sends first.
inline constexpr int kAnySource = -1;

struct ReceiveOptions {
  // Also accepts a message of fewer bytes, and leaves the rest of the buffer as it is. The dtypes
  // may then differ if one is int8, uint8 or bytes, or if the message is empty.
  bool allow_shorter = false;
};

// Who enforces the timeout of a monitored barrier. The other ranks wait for the group's timeout.
enum class BarrierMonitor : uint8_t { kEveryRank, kRankZero };

// What one rank has done of one operation by one route.
struct Traffic {
  Operation operation;
  std::string_view route;  // Such as "staged", "in_place" or "nccl". It is valid for ever.
  uint64_t calls;
  uint64_t bytes;  // Of its inputs, or of its outputs in calls where it has no input.
};

// A collective, send or receive that has been started. It goes on by itself, also if every Work
// for it is dropped. Its buffers must stay valid and untouched until it is done; from then on
// Shoal does not touch them, whatever the outcome. Thread-safe, and may outlive its group.
class Work {
 public:
  Work(const Work&) = default;
  Work& operator=(const Work&) = default;

  bool done() const;

  // Waits until done, for which the group's timeout applies, and returns the outcome.
  Status Wait() const;

  // The same, but kDeadlineExceeded after `timeout`. That leaves the work and the group as they
  // were, which done() tells apart from the group's own timeout.
  Status Wait(Duration timeout) const;

  // Calls `callback` with the outcome, on another thread, where it may use the group and wait.
  // A group's callbacks run one at a time, in the order in which their work ends.
  void OnDone(std::function<void(const Status&)> callback) const;

  // The rank whose message a receive got. Valid once it has succeeded.
  int source() const;

 private:
  friend struct Access;
  struct Impl;
  Work() = default;

  std::shared_ptr<const Impl> impl_;
};

// One rank's membership of a group. Thread-safe.
//
// Collectives run in the order issued, after the earlier work of the issuing thread's current
// stream, and all ranks must issue the same ones. A death, a timeout, a disagreement or an abort
// fails the group on every rank: pending and later calls return an error that names the cause,
// and from which Failure::Of gets it as a value. Arguments that are bad on every rank give
// kInvalidArgument, and the group goes on. In a forked child every call fails, and destroying the
// group is harmless.
class ProcessGroup {
 public:
  // Returns when all `size` ranks have joined. `store` is not used after that.
  static StatusOr<std::unique_ptr<ProcessGroup>> Create(Store& store, int rank, int size,
                                                        const GroupOptions& options = {});

  // Shutdown, with two seconds for pending work.
  ~ProcessGroup();

  int rank() const;
  int size() const;

  // Each member's rank in the whole job: see GroupOptions::global_ranks.
  std::vector<int> global_ranks() const;

  // Returns when this rank's output is complete and its buffers are its own again.
  Status Run(const Collective& collective);

  // The same without waiting. Blocks from Allocate are kept until the work is done.
  Work Start(const Collective& collective);

  // A batch makes any number of collectives through its argument, with none of another thread's
  // in between, and may prepare each from the last one's results. It must not throw, or call the
  // group. If it returns an error of its own, the group fails.
  using Runner = std::function<Status(const Collective&)>;
  using Batch = std::function<Status(const Runner&)>;
  Status RunBatch(const Batch& batch);
  Work StartBatch(Batch batch);

  // Messages progress apart from collectives. They match by source and tag, in order within a
  // pair and tag, and both sides must pass the same dtype and count. A send of up to 64 KiB ends
  // without its receive. The timeout starts when Wait() or OnDone is called on the Work.
  Work Send(ConstBuffer buffer, int destination, int tag = 0);
  Work Receive(Buffer buffer, int source, int tag = 0, ReceiveOptions options = {});

  // A barrier, apart from the order of collectives, that fails the group unless all ranks arrive
  // within `timeout`. The ranks that did not are named in the error, and put in `late`.
  Status MonitoredBarrier(Duration timeout, std::vector<int>* late = nullptr,
                          BarrierMonitor monitor = BarrierMonitor::kEveryRank);

  // What the group's failures call it from now on.
  void SetDescription(std::string_view description);

  Duration timeout() const;
  void SetTimeout(Duration timeout);

  // Fails the group. Pending work ends promptly, on every rank.
  void Abort(std::string_view reason = "aborted the group");

  // Lets pending collectives and sends end, for `grace` at most, cancels pending receives, and
  // leaves the group. With nothing pending, or after a failure, it needs no peer.
  void Shutdown(Duration grace = kForever);

  // Forms the group's one successor, without the `excluded` ranks and without any that have died
  // or left, and then shuts this group down. It needs no store, and the group may have failed.
  // Every other rank must call it, within the timeout. A rank that another has excluded gets an
  // error. After a timeout it may be called again, to exclude the late ranks too.
  // `excluded` holds global ranks, as a Failure does, and survivors keep theirs and their order.
  StatusOr<std::unique_ptr<ProcessGroup>> Shrink(const std::vector<int>& excluded);

  // Why calls fail, or a success.
  Status failure() const;

  // How many collectives have begun.
  uint64_t calls() const;
  std::vector<Traffic> traffic() const;

 private:
  struct Impl;
  explicit ProcessGroup(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace SHOAL_API_NAMESPACE

#endif  // SHOAL_PROCESS_GROUP_H_
