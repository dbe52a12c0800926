#pragma once

#include "runtime/ir/graph.h"
#include "runtime/ir/traits.h"

/// Forms of tugline's own ops that several passes emit.
namespace tugline {

/// Turns an `mm` or `addmm` into `ir::kMatmulOp`, if that can express it. Returns whether the op is
/// now one of our matmuls, with dense factors of that dtype.
bool to_own_matmul(pb::Op& op, const ir::Graph& graph, std::string_view dtype = "float32");

/// The same for either 16-bit dtype.
inline bool to_own_half_matmul(pb::Op& op, const ir::Graph& graph) {
  return to_own_matmul(op, graph, "bfloat16") || to_own_matmul(op, graph, "float16");
}

/// The eight numbers of kernels/window.h. `lists` are the size, stride, padding and dilation, each
/// with one or two numbers.
pb::Value window_value(std::initializer_list<pb::Value> lists);

}  // namespace tugline
