#ifndef SHOAL_COLLECTIVES_MESSAGE_H_
#define SHOAL_COLLECTIVES_MESSAGE_H_

#include "collectives/buffer.h"

namespace shoal {

// A buffer, and the rank that it goes to or comes from.
struct Message {
  Buffer buffer;
  int peer;
};

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_MESSAGE_H_
