#ifndef SHOAL_COLLECTIVES_EXECUTOR_H_
#define SHOAL_COLLECTIVES_EXECUTOR_H_

#include "absl/functional/function_ref.h"

namespace shoal {

// Threads that a caller lends to a large collective, which spreads its copying and reducing over
// them. Results have the same bits with any number. Shoal calls these functions only on the
// program's own threads, never on one that it has started.
class Executor {
 public:
  virtual ~Executor() = default;

  // How many tasks it can run at once while keeping no more than `cores` cores busy.
  virtual int Concurrency(int cores) const = 0;

  // Runs task(0) to task(count - 1), in any order and on any threads, and returns when all have
  // ended. The tasks never wait, and neither they nor this may throw.
  virtual void ParallelFor(int count, absl::FunctionRef<void(int)> task) = 0;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_EXECUTOR_H_
