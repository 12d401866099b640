// How an agreed collective goes through the leaders.
//
// Its data is cut into blocks, and a block into a slice for each machine. A block takes three
// steps:
//
//   up      A machine's ranks bring it to their leader, which starts a first exchange.
//   across  The first exchange has ended. A leader works on its slice, and starts a second.
//   down    That has ended too. The leader hands the result to its ranks.
//
// Three blocks are under way at once, one at each step, so the network carries two while shared
// memory works on the third. Block b of every input is read before block b of any output is
// written.

#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_PIPELINE_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_PIPELINE_H_

#include <array>
#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "base/status.h"
#include "collectives/hierarchical/links.h"
#include "collectives/hierarchical/scratch.h"
#include "collectives/net/request.h"

namespace shoal::hierarchical {

// What one block holds while it is under way.
struct Block {
  size_t index = 0;
  std::vector<size_t> cuts;  // Machine m's slice runs from cuts[m] to cuts[m + 1].
  Bytes own;                 // What this machine contributes.
  Bytes incoming;            // What the others contribute to its slice.
  Bytes result;
  std::array<Scratch, 4> scratch;
  std::vector<Request> awaited_across;
  std::vector<Request> awaited_down;
};

// One operation's three steps. Each is called on every rank.
class Flow {
 public:
  virtual ~Flow() = default;

  virtual size_t blocks() const = 0;
  virtual absl::Status Up(Block& block) = 0;
  virtual void Across(Block& block) = 0;
  virtual absl::Status Down(Block& block) = 0;
};

// For one thread at a time.
class Pipeline {
 public:
  explicit Pipeline(Links& links) : links_(links) {}

  // An error has failed the group.
  absl::Status Run(Flow&& flow) {
    const size_t count = flow.blocks();
    for (size_t turn = 0; turn < count + 2; ++turn) {
      if (turn < count) {
        At(turn).index = turn;
        SHOAL_RETURN_IF_ERROR(flow.Up(At(turn)));
      }
      if (turn >= 1 && turn - 1 < count) {
        SHOAL_RETURN_IF_ERROR(links_.AwaitMachines(At(turn - 1).awaited_across));
        flow.Across(At(turn - 1));
      }
      if (turn >= 2) {
        SHOAL_RETURN_IF_ERROR(links_.AwaitMachines(At(turn - 2).awaited_down));
        SHOAL_RETURN_IF_ERROR(flow.Down(At(turn - 2)));
      }
    }
    return absl::OkStatus();
  }

  // After a failure: drops what is pending on the network, which then leaves all memory alone.
  void Abandon() {
    for (Block& block : blocks_) {
      block.awaited_across.clear();
      block.awaited_down.clear();
    }
  }

 private:
  Block& At(size_t index) { return blocks_[index % blocks_.size()]; }

  Links& links_;
  std::array<Block, 3> blocks_;
};

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_PIPELINE_H_
