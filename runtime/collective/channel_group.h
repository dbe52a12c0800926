#pragma once

#include <memory>
#include <vector>

#include "runtime/collective/communicator.h"
#include "runtime/transport/channel.h"

namespace tugline {

/// The group of the job's `ranks` for tensors on the CPU. It takes their channels out of
/// `transport`, and does all its work on the calling thread. With `spins`, that thread has a core
/// to itself, and keeps it for a while as it waits.
///
/// Each sum is in rank order, whatever the tensor's size and wherever the ranks are. A call that
/// throws ends the group on all ranks, so none of them waits for the one that has failed.
std::unique_ptr<Communicator> make_channel_group(CollectiveTransport& transport,
                                                 const std::vector<int>& ranks, bool spins);

}  // namespace tugline
