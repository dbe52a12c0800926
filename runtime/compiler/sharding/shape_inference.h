#pragma once

#include <optional>
#include <vector>

#include "runtime/compiler/sharding/axes.h"
#include "runtime/ir/graph.h"

namespace tugline::sharding {

/// Gives the graph's variables their symbolic shapes. A program stores only the example's sizes, in
/// which a dynamic dimension may equal the number of heads by chance. `axes` has one for each op.
void infer_shapes(ir::Graph& graph, const std::vector<std::optional<Axes>>& axes);

}  // namespace tugline::sharding
