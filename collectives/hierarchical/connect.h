#ifndef SHOAL_COLLECTIVES_HIERARCHICAL_CONNECT_H_
#define SHOAL_COLLECTIVES_HIERARCHICAL_CONNECT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "collectives/gloo/address_book.h"
#include "collectives/gloo/network.h"

namespace shoal::hierarchical {

// Calls `connect`, and makes the threads and sockets that Gloo opens fit for a process that forks,
// shares its cores and outlives its peers. Null if `size` is 1. An error begins with `name`, and
// reaches the peers that are still waiting for an address.
absl::StatusOr<std::unique_ptr<Network>> ConnectNetwork(
    NetworkFactory connect, const std::shared_ptr<AddressBook>& addresses, int rank, int size,
    const std::string& name, Duration timeout);

}  // namespace shoal::hierarchical

#endif  // SHOAL_COLLECTIVES_HIERARCHICAL_CONNECT_H_
