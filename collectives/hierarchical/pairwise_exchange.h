#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_PAIRWISE_EXCHANGE_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_PAIRWISE_EXCHANGE_H_

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/hierarchical/links.h"
#include "collectives/hierarchical/scratch.h"
#include "collectives/net/request.h"

namespace shoal::hierarchical {

// gather, scatter and all_to_all. Each byte has one receiver, so a leader would save nothing: ranks
// send straight to those on other machines, while neighbours use shared memory. For one thread at a
// time.
class PairwiseExchange {
 public:
  PairwiseExchange(Links& links, size_t block_bytes);

  // `longest` is the agreed size of the largest part. An error has failed the group.
  absl::Status Run(const Call& call, size_t longest);

  // After a failure: drops what is pending on the network.
  void Abandon() { requests_.clear(); }

 private:
  Links& links_;
  const Topology& topology_;
  const size_t piece_bytes_;
  std::vector<int> remote_;
  Scratch outgoing_;
  Scratch incoming_;
  std::vector<Request> requests_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> outputs_;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_PAIRWISE_EXCHANGE_H_
