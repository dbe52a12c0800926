#pragma once

#include <string>

#include "messages/cluster.pb.h"

namespace tugline {

/// Describes this process and its machine, except for its listening addresses. `torch_version` is
/// that of the torch that Python has found; if empty, it is the one that tugline was built with.
pb::Join this_node(const std::string& torch_version);

/// Whether two nodes can share memory: they have the same kernel, network namespace and host name.
bool shares_memory(const pb::Join& one, const pb::Join& other);

/// Returns text such as "pid 71 on node2 at 10.0.0.2".
std::string describe_node(const pb::Join& node);

/// Returns text such as "8 cores, 31 GiB, cpu, cuda:0 and torch 2.16.0".
std::string resources_of(const pb::Join& node);

/// Returns the fatal NODE failure for the loss of `node`, which had `rank`.
pb::Failure node_failure(int rank, const pb::Join& node, const std::string& cause);

/// Returns text such as ", as rank 1 on node2 sees it".
std::string as_seen_by(int rank, const pb::Join& node);

}  // namespace tugline
