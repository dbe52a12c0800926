#pragma once

#include <vector>

#include "runtime/collective/communicator.h"
#include "runtime/transport/channel.h"

/// NCCL opens sockets of its own, which the job's secret and TLS cannot cover.
namespace tugline {

/// Whether NCCL among `ranks` would send in the clear what `tls` is to hide.
bool nccl_would_bypass_tls(const pb::Connect& plan, const std::vector<int>& ranks);

/// Whether the job's first `size` ranks, which all call this, can use NCCL: they need a GPU each.
/// If so, it has bound NCCL to the job's interface, or to loopback if NCCL is to stay on this host.
bool prepare_nccl(Rendezvous& rendezvous, const CollectiveTransport& transport, int size, int gpu);

}  // namespace tugline
