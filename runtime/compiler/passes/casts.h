#pragma once

#include <string>

#include "runtime/ir/graph.h"

/// Casts between float32 and the 16-bit dtypes, as several passes find and add them.
namespace tugline {

inline constexpr const char* kCastOp = "aten::_to_copy";

inline bool is_half(const pb::Variable& variable) {
  return variable.dtype() == "bfloat16" || variable.dtype() == "float16";
}

/// Whether the variable is dense, and has one of the dtypes that our CPU kernels take.
bool is_float_or_half(const ir::Graph& graph, ir::Var variable);
/// Whether it is also in row-major order.
bool is_row_major_float_or_half(const ir::Graph& graph, ir::Var variable);

/// Whether the op changes nothing but the dtype, from one of those to another.
bool is_cast(const ir::Graph& graph, const pb::Op& op);
/// Whether it is such a cast of a float32 weight that the program leaves unchanged.
bool is_weight_cast(const ir::Graph& graph, const pb::Op& op);

/// If a cast to float32 produces `value` for its one use, returns the cast's input. Otherwise it
/// returns the value.
const pb::Value& before_widening(const ir::Graph& graph, const pb::Value& value);

/// Adds a temporary that is like `original` after a cast to that dtype.
ir::Var add_like_cast(ir::Builder& builder, ir::Var original, const std::string& dtype);
/// Appends a cast into `result`, and returns the op.
pb::Op& add_cast(ir::Builder& builder, ir::Var source, ir::Var result);
/// Appends a cast into a new temporary, and returns that.
ir::Var cast_to(ir::Builder& builder, ir::Var source, const std::string& dtype);

}  // namespace tugline
