// How every collective begins: the ranks find out whether they are making the same call.
//
// A machine's ranks pool their signatures. Its leader sends them to every other leader in a header,
// judges all, and tells its ranks. Only then is anything sent whose size depends on the call,
// except that a small all_reduce rides in the headers and ends here, as a barrier does. The receive
// of a header has room for the largest, and is posted a call ahead, so that its sender need not
// wait.

#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_SIGNATURE_EXCHANGE_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_SIGNATURE_EXCHANGE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/hierarchical/links.h"
#include "collectives/hierarchical/scratch.h"
#include "collectives/hierarchical/split_reducer.h"
#include "collectives/net/request.h"
#include "collectives/overlap.h"
#include "collectives/signature.h"

namespace shoal::hierarchical {

// For one thread at a time.
class SignatureExchange {
 public:
  // The same on all ranks.
  struct Result {
    enum Kind : uint64_t { kDisagreed, kRefusedByAll, kAgreed, kDone };

    Kind kind;
    uint64_t longest;  // Of any rank's parts.
  };

  // Both must outlive this.
  SignatureExchange(Links& links, SplitReducer& reducer, size_t eager_bytes);

  // An error has failed the group.
  absl::StatusOr<Result> Run(const Call& call);

  // Whether some of this machine's ranks may have passed the same memory to the last call.
  bool same_memory() const { return same_memory_; }

  // After a failure: drops what is pending on the network.
  void Abandon();

 private:
  struct Entry {
    Signature signature;
    double factor;
  };

  // The other leaders' headers for one call.
  struct Inbox {
    std::vector<Scratch> headers;
    std::vector<Request> requests;
  };

  size_t EntryBytes(int machine) const { return topology_.ranks(machine).size() * sizeof(Entry); }
  Bytes HeaderOf(Inbox& inbox, int machine) const;
  void Expect(Inbox& inbox);
  Agreement AmongNeighbours(const Signature& own, Bytes entries) const;
  absl::StatusOr<bool> CheckNeighboursOverlap(const Call& call, Extents own);
  absl::StatusOr<Result> ExchangeHeaders(const Signature& own, size_t row_bytes, Bytes result);

  Links& links_;
  SplitReducer& reducer_;
  const Topology& topology_;
  const size_t eager_bytes_;
  std::array<Inbox, 2> inboxes_;  // This call's, and the next one's.
  std::vector<Request> sends_;
  Scratch answer_;
  bool same_memory_ = false;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_SIGNATURE_EXCHANGE_H_
