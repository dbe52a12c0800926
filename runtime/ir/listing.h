#pragma once

#include <string>

#include "runtime/ir/graph.h"

/// Programs as text for people.
namespace tugline {

/// Lists the inputs and the state, and then has a line for each op.
std::string listing(const ir::Graph& graph);
std::string listing(const pb::Op& op, const Variables& variables);

/// The role in lower case, such as "forward".
std::string role_name(pb::Role role);

}  // namespace tugline
