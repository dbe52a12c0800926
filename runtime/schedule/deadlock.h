#pragma once

#include "messages/task.pb.h"

namespace tugline {

/// Returns the graph with its Source and Sink, and the number of messages that each Sink awaits.
///
/// Throws a CONFIG error if a task or an edge is malformed, or if a run would deadlock or leave
/// messages behind. For a deadlock it names the cycle of waiting tasks and the buffers to enlarge.
pb::TaskGraph checked_graph(pb::TaskGraph graph, int ranks);

}  // namespace tugline
