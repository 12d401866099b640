// Lets a C++ program's groups span machines. Do not link it together with libtorch, which has a
// Gloo of its own.
//
//   shoal::ProcessGroup::Create(store, rank, size, {.network = shoal::ConnectGloo});

#ifndef SHOAL_COLLECTIVES_GLOO_GLOO_NETWORK_H_
#define SHOAL_COLLECTIVES_GLOO_GLOO_NETWORK_H_

#include <memory>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "collectives/gloo/network.h"

namespace shoal {

// The NetworkFactory of the system's Gloo, over TCP. A group uses the interfaces named in
// GLOO_SOCKET_IFNAME, or else the address of this machine's host name.
absl::StatusOr<std::unique_ptr<Network>> ConnectGloo(const std::shared_ptr<AddressBook>& addresses,
                                                     int rank, int size, Duration timeout);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_GLOO_GLOO_NETWORK_H_
