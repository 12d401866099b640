// A channel to a rank on another machine. Frames go over the pair's control connection, and the
// data of an announced message goes through the Network, straight from buffer to buffer.
//
// A thread can wait for only one of Gloo's requests, so the first bulk receive starts one for the
// channel. A bulk send needs none, as the receiver confirms it.

#ifndef SHOAL_COLLECTIVES_MESSAGES_NETWORK_CHANNEL_H_
#define SHOAL_COLLECTIVES_MESSAGES_NETWORK_CHANNEL_H_

#include <memory>

#include "collectives/gloo/network.h"
#include "collectives/group/group_context.h"
#include "collectives/messages/channel.h"

namespace shoal {

// This rank must stay in the group for as long as the channel lives.
std::unique_ptr<Channel> MakeNetworkChannel(GroupContext& context, std::shared_ptr<Network> network,
                                            int peer);

}  // namespace shoal

#endif  // SHOAL_COLLECTIVES_MESSAGES_NETWORK_CHANNEL_H_
