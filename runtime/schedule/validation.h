#pragma once

#include "runtime/schedule/topology.h"

/// Static checks of a task graph. All throw CONFIG errors.
namespace tugline {

/// Checks each task and edge of a graph that does not have its Source and Sink yet.
void validate(const pb::TaskGraph& graph, int ranks);

/// A loop runs as often as its data says, so no task in it may count its firings.
void validate_loop_bodies(const Topology& topology);

/// Parses "Compute" and the other type names, in any letter case.
pb::Task::Type parse_task_type(const std::string& name);
std::string task_type_name(pb::Task::Type type);

}  // namespace tugline
