#ifndef SHOAL_BACKEND_TORCH_TORCH_NETWORK_H_
#define SHOAL_BACKEND_TORCH_TORCH_NETWORK_H_

#include <memory>

#include "absl/status/statusor.h"
#include "base/deadline.h"
#include "collectives/gloo/network.h"

namespace shoal::torch_adapter {

// The NetworkFactory of torch's own Gloo. Takes the GIL. The network never needs it.
absl::StatusOr<std::unique_ptr<Network>> ConnectTorchGloo(
    const std::shared_ptr<AddressBook>& addresses, int rank, int size, Duration timeout);

}  // namespace shoal::torch_adapter

#endif  // SHOAL_BACKEND_TORCH_TORCH_NETWORK_H_
