#include "backend/api/conversions.h"
#include "collectives/gloo/gloo_network.h"

namespace shoal::v1 {

const Network* GlooNetwork() {
  static constexpr Network kGloo = {ConnectGloo};
  return &kGloo;
}

}  // namespace shoal::v1
