// A Network between threads of one process, which ThreadSanitizer can follow. It keeps to what
// Gloo promises and no more: data moves on another thread, after a random delay, and only once its
// receive is posted.

#ifndef SHOAL_TESTS_CC_MEMORY_NETWORK_H_
#define SHOAL_TESTS_CC_MEMORY_NETWORK_H_

#include <memory>

#include "absl/status/statusor.h"
#include "collectives/gloo/network.h"

namespace shoal::testing {

// A NetworkFactory.
absl::StatusOr<std::unique_ptr<Network>> ConnectInMemory(
    const std::shared_ptr<AddressBook>& addresses, int rank, int size, Duration timeout);

// In every network that exists now, nothing more moves to or from `rank`, and nobody is told.
void CutOff(int rank);

}  // namespace shoal::testing

#endif  // SHOAL_TESTS_CC_MEMORY_NETWORK_H_
