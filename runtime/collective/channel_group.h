#pragma once

#include <memory>
#include <vector>

#include "runtime/collective/communicator.h"
#include "runtime/transport/channel.h"

namespace tugline {

/// Creates a communicator for CPU tensors among the job's `ranks`. It takes their channels out of
/// `transport`, and does all its work on the calling thread. `spins` says that this thread has a
/// core to itself, and may busy-wait before it sleeps.
///
/// Sums are always in rank order, whatever the tensor's size and wherever the ranks are. A call
/// that throws aborts the group on all ranks, so none of them waits for the failed one.
std::unique_ptr<Communicator> make_channel_group(CollectiveTransport& transport,
                                                 const std::vector<int>& ranks, bool spins);

}  // namespace tugline
