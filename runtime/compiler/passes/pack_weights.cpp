#include <algorithm>
#include <map>

#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/packed_matmul.h"

namespace tugline {
namespace {

/// An op that could read a packed matrix in place of one of its arguments.
struct Reader {
  ir::MutableGraph* graph;
  pb::Op* op;
  /// The weight as a matmul's right factor. A lookup's table is its transpose.
  at::Tensor matrix;
};

bool is_embedding(const pb::Op& op) { return op.type() == "aten::embedding"; }

/// The op's weight as a right factor, or an undefined tensor if the op cannot read it packed.
at::Tensor packable_matrix(const Module& module, const ir::Graph& graph, const pb::Op& op) {
  const at::Tensor* weight = nullptr;
  if (is_embedding(op)) {
    weight = module.weight(graph, op.arguments(0));
  } else if (op.type() == "aten::mm") {
    weight = module.weight(graph, op.arguments(1));
  } else if (op.type() == "aten::addmm" && is_literal(op.arguments(3), 1) &&
             is_literal(op.arguments(4), 1)) {
    const at::Tensor* bias = module.weight(graph, op.arguments(0));
    weight = module.weight(graph, op.arguments(2));
    if (!bias || !weight || bias->sizes() != weight->sizes().slice(1)) return {};
  }
  if (weight == nullptr || weight->dim() != 2) return {};
  at::Tensor matrix = is_embedding(op) ? weight->t() : *weight;
  return is_worth_packing(matrix) ? matrix : at::Tensor();
}

const void* memory_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

/// A key that is equal for equal views of one storage.
std::vector<int64_t> view_of(const at::Tensor& matrix) {
  return {matrix.storage_offset(), matrix.size(0), matrix.size(1), matrix.stride(0),
          matrix.stride(1)};
}

using ReadersByView = std::map<std::vector<int64_t>, std::vector<Reader>>;

/// Whether the packed matrices would replace the storage, so that memory use does not grow.
bool replaces_memory(const ReadersByView& views, size_t reads_of_memory) {
  size_t readers = 0;
  size_t bytes = 0;
  bool multiplies = false;
  for (const auto& [view, equals] : views) {
    readers += equals.size();
    bytes += equals[0].matrix.nbytes();
    multiplies |= std::ranges::any_of(equals, [](const Reader& r) { return !is_embedding(*r.op); });
  }
  return multiplies && readers == reads_of_memory &&
         bytes <= views.begin()->second[0].matrix.storage().nbytes();
}

void read_packed(const Module& module, const Reader& reader, const std::string& name) {
  pb::Op& op = *reader.op;
  const pb::Value panels = module.add_variable(*reader.graph, name);
  const pb::Value columns = integer_value(reader.matrix.size(1));
  const pb::Value none;
  if (is_embedding(op))
    return ir::Builder::replace(op, ir::kPackedLookupOp, {panels, columns, op.arguments(1)});
  const bool has_bias = op.type() == "aten::addmm";
  ir::Builder::replace(
      op, ir::kPackedMatmulOp,
      {op.arguments(has_bias ? 1 : 0), panels, columns, has_bias ? op.arguments(0) : none,
       integer_value(static_cast<int64_t>(Activation::kNone)), none, none, boolean_value(false)});
}

}  // namespace

void pack_weights(Module& module) {
  std::map<const void*, size_t> reads;
  for (const std::string& name : module.weights_read()) {
    const auto found = module.weights().find(name);
    if (found != module.weights().end() && found->second.has_storage()) {
      ++reads[memory_of(found->second)];
    }
  }
  std::map<const void*, ReadersByView> memories;
  for (ir::MutableGraph& graph : module.graphs()) {
    for (pb::Op& op : graph.ops()) {
      const at::Tensor matrix = packable_matrix(module, graph, op);
      if (!matrix.defined()) continue;
      memories[memory_of(matrix)][view_of(matrix)].push_back({&graph, &op, matrix});
    }
  }
  for (auto& [memory, views] : memories) {
    if (!replaces_memory(views, reads[memory])) continue;
    for (const auto& [view, equals] : views) {
      const std::string name = module.store(pack_matrix(equals[0].matrix));
      for (const Reader& reader : equals) read_packed(module, reader, name);
    }
    views.clear();
    module.release_unread_weights();
  }
}

}  // namespace tugline
