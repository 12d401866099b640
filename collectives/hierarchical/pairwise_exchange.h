#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_PAIRWISE_EXCHANGE_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_PAIRWISE_EXCHANGE_H_

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/gloo/network.h"
#include "collectives/hierarchical/links.h"
#include "collectives/hierarchical/parcel.h"
#include "collectives/hierarchical/scratch.h"

namespace shoal::hierarchical {

// gather, scatter and all_to_all. Each byte has one taker, so a leader would save nothing: ranks
// send straight to those on other machines, while neighbours use shared memory. The network sees
// only staging, so what a failure leaves pending can stay, and does not jam the connection that
// farewells need. For one thread at a time.
class PairwiseExchange {
 public:
  // `mesh` joins all ranks, or is null if there is one. Both must outlive this.
  PairwiseExchange(Links& links, Network* mesh, size_t block_bytes);

  // `longest` is the agreed size of the largest part. An error has failed the group.
  absl::Status Run(const Call& call, size_t longest);

 private:
  Links& links_;
  const Topology& topology_;
  Network* const mesh_;
  const size_t piece_bytes_;
  std::vector<int> remote_;
  Scratch outgoing_;
  Scratch incoming_;
  std::vector<Parcel> parcels_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> outputs_;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_PAIRWISE_EXCHANGE_H_
