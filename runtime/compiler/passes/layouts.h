#pragma once

#include "runtime/ir/graph.h"

/// What a pass may assume of a variable's sizes and layout. With a dynamic dimension, `sizes` are
/// only an example's. They may guide the choice of a kernel, which must then take any other sizes.
namespace tugline {

/// Whether any size may differ from the example's.
bool has_dynamic_size(const pb::Variable& variable);
bool has_dynamic_size(const pb::Variable& variable, int dim);

/// Whether the two have equal sizes in every run.
bool have_equal_sizes(const pb::Variable& a, const pb::Variable& b);

/// The strides at capture. Their order holds in every run. They are empty if it is not known.
std::vector<int64_t> example_strides(const pb::Variable& variable);

/// Whether the dimensions lie in row-major order, and the example has elements and no gaps. A slice
/// may have gaps at another length, so a kernel must still check its inputs.
bool is_row_major(const pb::Variable& variable);
bool is_row_major_float(const ir::Graph& graph, ir::Var variable);

}  // namespace tugline
