#include <algorithm>
#include <map>
#include <optional>

#include "runtime/compiler/passes/matrix_readers.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/packed_matmul.h"

namespace tugline {
namespace {

/// An op that could read a packed matrix in place of one of its arguments.
struct Reader {
  ir::MutableGraph* graph;
  int index;
  EncodedMatrix matrix;

  pb::Op& op() const { return graph->op(index); }
};

bool looks_up_narrow_rows(const pb::Op& op) {
  return op.type() == ir::kDequantizeOp &&
         op.arguments(ir::DequantizeArgument::kIndices).has_variable();
}

bool looks_up(const pb::Op& op) { return is_embedding(op) || looks_up_narrow_rows(op); }

/// The constant that an `ir::kDequantizeOp` turns into float32.
std::optional<EncodedMatrix> narrow_matrix(const Module& module, const ir::Graph& graph,
                                           const pb::Op& op) {
  using Argument = ir::DequantizeArgument;
  if (!graph.is_float(op.results(0))) return std::nullopt;
  const at::Tensor* scales = module.weight(graph, op.arguments(Argument::kScales));
  return EncodedMatrix{*module.weight(graph, op.arguments(Argument::kValues)),
                       scales != nullptr ? *scales : at::Tensor(),
                       op.arguments(Argument::kDepth).integer(),
                       op.arguments(Argument::kGroupDepth).integer()};
}

/// Whether one of the packed ops can do what this reader of a matrix does.
bool has_packed_form(const Module& module, const ir::Graph& graph, const pb::Op& op,
                     const EncodedMatrix& matrix) {
  if (op.type() == "aten::_grouped_mm") {
    return matrix.values.dim() == 3 && graph[op.arguments(0)].sizes_size() == 2 &&
           op.arguments(2).has_variable() && !op.arguments(3).has_variable();
  }
  if (matrix.values.dim() != 2) return false;
  if (op.type() != "aten::addmm") return true;
  const at::Tensor* bias = module.weight(graph, op.arguments(0));
  return is_literal(op.arguments(3), 1) && is_literal(op.arguments(4), 1) && bias != nullptr &&
         bias->dim() == 1 && bias->size(0) == matrix.columns();
}

/// The constant matrix that the op reads, if it has one.
std::optional<EncodedMatrix> matrix_of(const Module& module, const ir::Graph& graph,
                                       const pb::Op& op) {
  if (looks_up_narrow_rows(op)) return narrow_matrix(module, graph, op);
  if (matrix_argument(op) < 0) return std::nullopt;
  const pb::Value& argument = op.arguments(matrix_argument(op));
  if (const pb::Op* decoder = graph.solely_produced_by(argument, ir::kDequantizeOp))
    return looks_up(*decoder) ? std::nullopt : narrow_matrix(module, graph, *decoder);
  const at::Tensor* weight = module.weight(graph, argument);
  if (weight == nullptr || !graph.is_float(argument) || weight->dim() < 2 || weight->numel() == 0 ||
      !packs_float32())
    return std::nullopt;
  const at::Tensor values = is_embedding(op) ? *weight : weight->transpose(-1, -2);
  return EncodedMatrix{values, {}, values.size(-1)};
}

const void* memory_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

/// A key that is equal for equal views of one storage.
std::vector<int64_t> view_of(const at::Tensor& values) {
  std::vector<int64_t> key = values.sizes().vec();
  key.insert(key.end(), values.strides().begin(), values.strides().end());
  key.push_back(values.storage_offset());
  return key;
}

using ReadersByView = std::map<std::vector<int64_t>, std::vector<Reader>>;

/// Whether the packed matrices would replace the storage, so that memory use does not grow.
bool replaces_memory(const ReadersByView& views, size_t reads_of_memory) {
  size_t readers = 0;
  size_t bytes = 0;
  bool multiplies = false;
  for (const auto& [view, equals] : views) {
    readers += equals.size();
    bytes += equals[0].matrix.values.nbytes();
    multiplies |= std::ranges::any_of(equals, [](const Reader& r) { return !looks_up(r.op()); });
  }
  return multiplies && readers == reads_of_memory &&
         bytes <= views.begin()->second[0].matrix.values.storage().nbytes();
}

void read_packed(const Module& module, const Reader& reader, const std::string& name) {
  pb::Op& op = reader.op();
  const pb::Value panels = module.add_variable(*reader.graph, name);
  const pb::Value layout = integers_value(packed_layout(reader.matrix));
  const pb::Value none;
  if (looks_up(op)) {
    const int indices = is_embedding(op) ? 1 : ir::DequantizeArgument::kIndices;
    return ir::Builder::replace(op, ir::kPackedLookupOp, {panels, layout, op.arguments(indices)});
  }
  // Erasing it now lets the narrow weight go before the next one is packed.
  if (const pb::Value& factor = op.arguments(matrix_argument(op));
      !is_persistent((*reader.graph)[factor]))
    reader.graph->erase(reader.graph->producer(factor));
  if (op.type() == "aten::_grouped_mm") {
    return ir::Builder::replace(op, ir::kPackedGroupedMatmulOp,
                                {op.arguments(0), panels, layout, op.arguments(2)});
  }
  const bool has_bias = op.type() == "aten::addmm";
  ir::Builder::replace(
      op, ir::kPackedMatmulOp,
      {op.arguments(has_bias ? 1 : 0), panels, layout, has_bias ? op.arguments(0) : none,
       integer_value(static_cast<int64_t>(Activation::kNone)), none, none, boolean_value(false),
       none});
}

/// The readers of each storage that packing would replace, in the order of first use.
std::vector<ReadersByView> packable_memories(Module& module) {
  std::map<const void*, size_t> reads;
  for (const std::string& name : module.weights_read()) {
    const auto found = module.weights().find(name);
    if (found != module.weights().end() && found->second.has_storage()) {
      ++reads[memory_of(found->second)];
    }
  }
  std::map<const void*, ReadersByView> memories;
  std::vector<const void*> order;
  for (ir::MutableGraph& graph : module.graphs()) {
    for (int i = 0; i < graph.size(); ++i) {
      const std::optional<EncodedMatrix> matrix = matrix_of(module, graph, graph.op(i));
      if (!matrix || !has_packed_form(module, graph, graph.op(i), *matrix)) continue;
      const void* memory = memory_of(matrix->values);
      if (!memories.contains(memory)) order.push_back(memory);
      memories[memory][view_of(matrix->values)].push_back({&graph, i, *matrix});
    }
  }
  std::vector<ReadersByView> packable;
  for (const void* memory : order) {
    if (replaces_memory(memories[memory], reads[memory]))
      packable.push_back(std::move(memories[memory]));
  }
  return packable;
}

}  // namespace

void pack_weights(Module& module) {
  std::vector<ReadersByView> memories = packable_memories(module);
  int64_t bytes = 0;
  for (const ReadersByView& views : memories) {
    for (const auto& [view, equals] : views) bytes += MatrixPacker::bytes_for(equals[0].matrix);
  }
  MatrixPacker packer(bytes);
  for (ReadersByView& views : memories) {
    for (const auto& [view, equals] : views) {
      const std::string name = module.store(packer.pack(equals[0].matrix));
      for (const Reader& reader : equals) read_packed(module, reader, name);
    }
    views.clear();
    module.release_unread_weights();
  }
}

}  // namespace tugline
