// A channel to a rank of this machine: a ring in shared memory for each direction.
//
// A ring begins with its cells, one cache line for each frame, and the rest is for data that does
// not fit in its cell. The reader polls the next cell's sequence number, so a tiny message costs
// one transfer between cores. That number, and the reader's counts, are stored with release and
// loaded with acquire: bytes are written before they are read, and read before they are written
// over. Until then the reader may store to them too: see Tuning::claim_from_bytes.
//
// Two ranks also have one area that they trade: whoever has last received a message through it may
// send the next, or as much of it as fits. So an answer is written to lines that its sender has
// just read, and has in its own cache, which spares a second transfer of every line.

#ifndef SHOAL_COLLECTIVES_MESSAGES_SHM_CHANNEL_H_
#define SHOAL_COLLECTIVES_MESSAGES_SHM_CHANNEL_H_

#include <memory>

#include "collectives/group/group_segment.h"
#include "collectives/messages/channel.h"
#include "collectives/shm/tuning.h"

namespace shoal {

// `peer` is a rank of `segment`, and may be this rank. `segment` and `tuning` must outlive the
// channel.
std::unique_ptr<Channel> MakeShmChannel(shm::GroupSegment& segment, int peer,
                                        const shm::Tuning& tuning);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_MESSAGES_SHM_CHANNEL_H_
