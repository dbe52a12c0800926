#pragma once

#include <functional>
#include <vector>

#include "runtime/ir/ops.h"

/// Gives a part of a larger program a variable list of its own.
namespace tugline::ir {

/// Returns the variables that the feeds, ops and fetches name, in the order of first use.
std::vector<int> referenced_variables(pb::Program& part);

/// Replaces the part's variables by `variable_at(i)` for each of `indices`, in that order, and
/// renumbers all references. Its feeds get the kind FEED.
void adopt_variables(pb::Program& part, const std::vector<int>& indices,
                     const std::function<pb::Variable(int)>& variable_at);

}  // namespace tugline::ir
