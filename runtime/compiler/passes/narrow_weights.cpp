#include "runtime/compiler/passes/narrow_weights.h"

#include "runtime/compiler/passes/matrix_readers.h"
#include "runtime/compiler/passes/module.h"
#include "runtime/ir/traits.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

at::Tensor decoded(const NarrowWeight& weight) {
  const EncodedMatrix& m = weight.matrix;
  if (!m.scales.defined()) return m.values.to(weight.dtype);
  const at::Tensor factor =
      dequantize(m.values, m.scales, m.depth, m.group_depth, weight.dtype, {});
  return (weight.is_transposed ? factor : factor.transpose(-1, -2)).contiguous();
}

void dequantize_for_each(Module& module, const MatrixReaders& readers, const EncodedMatrix& matrix,
                         at::ScalarType dtype) {
  const std::string values_name = module.store(matrix.values);
  const std::string scales_name = matrix.scales.defined() ? module.store(matrix.scales) : "";
  const pb::Value depth = integer_value(matrix.depth),
                  group_depth = integer_value(matrix.group_depth);
  pb::Value wide;
  wide.set_dtype(std::string(dtype_name(dtype)));
  for (const auto& [each, index] : readers.readers) {
    ir::MutableGraph& graph = module.graphs()[each];
    pb::Op& op = graph.op(index);
    const pb::Value values = module.add_variable(graph, values_name);
    pb::Value scales;
    if (!scales_name.empty()) scales = module.add_variable(graph, scales_name);
    if (is_embedding(op)) {
      ir::Builder::replace(op, ir::kDequantizeOp,
                           {values, scales, depth, group_depth, wide, op.arguments(1)});
      continue;
    }
    pb::Value& factor = *op.mutable_arguments(matrix_argument(op));
    ir::Builder builder = graph.insert_before(index);
    factor = builder.compute(ir::kDequantizeOp, {values, scales, depth, group_depth, wide, {}},
                             builder.temporary_like(graph[factor]));
  }
}

}  // namespace

void add_narrow_weights(NarrowWeights weights, std::span<pb::RankProgram> programs, State& state) {
  if (weights.empty()) return;
  Module module(programs, {}, &state);
  std::vector<const ir::Graph*> graphs;
  for (const ir::Graph& graph : module.graphs()) graphs.push_back(&graph);
  const std::map<std::string, MatrixReaders> matrices = find_matrix_readers(graphs);
  while (!weights.empty()) {
    const auto entry = weights.extract(weights.begin());
    const NarrowWeight& weight = entry.mapped();
    const auto found = matrices.find(entry.key());
    if (found != matrices.end() && !weight.matrix.scales.defined()) {
      const at::Tensor& stored = weight.matrix.values;
      const at::Tensor values = found->second.is_transposed ? stored.transpose(-1, -2) : stored;
      dequantize_for_each(module, found->second, {values, {}, values.size(-1)}, weight.dtype);
    } else if (found != matrices.end() && found->second.is_transposed == weight.is_transposed) {
      dequantize_for_each(module, found->second, weight.matrix, weight.dtype);
    } else {
      state[entry.key()] = decoded(weight);
    }
  }
  module.commit();
}

}  // namespace tugline
