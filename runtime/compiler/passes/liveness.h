#pragma once

#include <set>

#include "messages/task.pb.h"
#include "runtime/schedule/topology.h"

namespace tugline {

/// The variables that a body's ops, channels and condition name.
std::set<int> variables_of(const pb::Body& body);

/// Has each variable freed by the task that is sure to be its last user, if there is one: the
/// others must all precede it in the graph. What a loop uses is freed by its Cond.
void plan_frees(pb::RankProgram& program, const Topology& topology);

/// All its ops as task 0.
pb::RankProgram as_one_body(const pb::Program& program);

/// For a program of one body, which runs once.
pb::RankProgram with_frees(pb::RankProgram program);

}  // namespace tugline
