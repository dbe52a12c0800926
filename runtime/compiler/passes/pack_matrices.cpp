#include <algorithm>
#include <map>

#include "runtime/compiler/passes/freezing_passes.h"
#include "runtime/kernels/packed_matmul.h"

namespace tugline {
namespace {

/// An op that could read a packed matrix in place of one of its arguments.
struct Reader {
  Occurrence at;
  /// As the right factor of a product, whose columns are a lookup's rows.
  at::Tensor matrix;
};

bool is_lookup(const pb::Op& op) { return op.type() == "aten::embedding"; }

/// Undefined if the op is no such reader.
at::Tensor packable_matrix(const Draft& draft, const pb::Op& op) {
  const at::Tensor* weight = nullptr;
  if (is_lookup(op)) {
    weight = draft.weight(op.arguments(0));
  } else if (op.type() == "aten::mm") {
    weight = draft.weight(op.arguments(1));
  } else if (op.type() == "aten::addmm" && is_literal(op.arguments(3), 1) &&
             is_literal(op.arguments(4), 1)) {
    const at::Tensor* bias = draft.weight(op.arguments(0));
    weight = draft.weight(op.arguments(2));
    if (!bias || !weight || bias->sizes() != weight->sizes().slice(1)) return {};
  }
  if (weight == nullptr || weight->dim() != 2) return {};
  at::Tensor matrix = is_lookup(op) ? weight->t() : *weight;
  return is_worth_packing(matrix) ? matrix : at::Tensor();
}

const void* memory_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

/// Equal for equal views of one memory.
std::vector<int64_t> view_of(const at::Tensor& matrix) {
  return {matrix.storage_offset(), matrix.size(0), matrix.size(1), matrix.stride(0),
          matrix.stride(1)};
}

using ReadersByView = std::map<std::vector<int64_t>, std::vector<Reader>>;

/// Whether the packed matrices would replace their memory, and not lie beside it or each other.
bool replaces_memory(const ReadersByView& views, size_t reads_of_memory) {
  size_t readers = 0;
  size_t bytes = 0;
  bool multiplies = false;
  for (const auto& [view, equals] : views) {
    readers += equals.size();
    bytes += equals[0].matrix.nbytes();
    multiplies |= std::ranges::any_of(equals, [](const Reader& r) { return !is_lookup(*r.at.op); });
  }
  return multiplies && readers == reads_of_memory &&
         bytes <= views.begin()->second[0].matrix.storage().nbytes();
}

void read_packed(const Reader& reader, const std::string& name) {
  pb::Op& op = *reader.at.op;
  const pb::Value panels = reader.at.draft->add_weight(name);
  const pb::Value columns = integer_value(reader.matrix.size(1));
  const pb::Value none;
  if (is_lookup(op)) return recast(op, kPackedLookupOp, {panels, columns, op.arguments(1)});
  const bool has_bias = op.type() == "aten::addmm";
  recast(
      op, kPackedProductOp,
      {op.arguments(has_bias ? 1 : 0), panels, columns, has_bias ? op.arguments(0) : none,
       integer_value(static_cast<int64_t>(Activation::kNone)), none, none, boolean_value(false)});
}

}  // namespace

void pack_matrices(Drafts& drafts) {
  std::map<const void*, size_t> reads;
  for (const std::string& name : drafts.names_read()) {
    const auto found = drafts.state().find(name);
    if (found != drafts.state().end() && found->second.has_storage()) {
      ++reads[memory_of(found->second)];
    }
  }
  std::map<const void*, ReadersByView> memories;
  for (const Draft& draft : drafts) {
    for (pb::Op& op : draft.ops()) {
      const at::Tensor matrix = packable_matrix(draft, op);
      if (!matrix.defined()) continue;
      memories[memory_of(matrix)][view_of(matrix)].push_back({{&draft, &op}, matrix});
    }
  }
  for (auto& [memory, views] : memories) {
    if (!replaces_memory(views, reads[memory])) continue;
    for (const auto& [view, equals] : views) {
      const std::string name = drafts.store(pack_matrix(equals[0].matrix));
      for (const Reader& reader : equals) read_packed(reader, name);
    }
    views.clear();
    drafts.release_unread();
  }
}

}  // namespace tugline
