#pragma once

#include <vector>

#include "runtime/collective/communicator.h"
#include "runtime/transport/channel.h"

/// NCCL opens sockets of its own, which the job's secret and TLS cannot cover.
namespace tugline {

/// Whether NCCL among `ranks` would send unencrypted traffic between hosts although `tls` is set.
bool nccl_would_bypass_tls(const pb::Connect& plan, const std::vector<int>& ranks);

/// Returns whether the job's first `size` ranks, which all call this, can use NCCL: they need a GPU
/// each. If so, it binds NCCL to the job's interface, or to loopback if it must stay on this host.
bool prepare_nccl(Rendezvous& rendezvous, const CollectiveTransport& transport, int size, int gpu);

}  // namespace tugline
