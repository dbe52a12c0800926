#include "runtime/compiler/passes/matrix_readers.h"

#include <algorithm>
#include <set>

namespace tugline {
namespace {

/// A weight, or its transpose.
struct WeightView {
  int weight;
  bool is_transposed;
};

bool swaps_last_two_dims(const pb::Op& op, int dims) {
  auto is_dim = [&](const pb::Value& value, int dim) {
    return is_literal(value, dim) || is_literal(value, dims + dim);
  };
  auto are_dims = [&](const pb::Value& a, const pb::Value& b) {
    return is_dim(a, -1) && is_dim(b, -2);
  };
  if (op.type() == "aten::t") return dims == 2;
  if (op.type() == "aten::transpose.int" && op.arguments_size() == 3)
    return are_dims(op.arguments(1), op.arguments(2)) || are_dims(op.arguments(2), op.arguments(1));
  if (op.type() != "aten::permute" || op.arguments_size() != 2) return false;
  const Values& order = op.arguments(1).list().items();
  return order.size() == dims && are_dims(order[dims - 2], order[dims - 1]);
}

int matrix_dims(const pb::Op& reader) { return reader.type() == "aten::_grouped_mm" ? 3 : 2; }

}  // namespace

int matrix_argument(const pb::Op& op) {
  if (op.results_size() != 1) return -1;
  if (is_embedding(op) && op.arguments_size() == 5) return 0;
  if (op.type() == "aten::mm" && op.arguments_size() == 2) return 1;
  if (op.type() == "aten::addmm" && op.arguments_size() == 5) return 2;
  return op.type() == "aten::_grouped_mm" && op.arguments_size() == 5 ? 1 : -1;
}

std::map<std::string, MatrixReaders> find_matrix_readers(
    const std::vector<const ir::Graph*>& graphs) {
  std::map<std::string, MatrixReaders> found;
  std::set<std::string> read_otherwise;
  for (size_t each = 0; each < graphs.size(); ++each) {
    const ir::Graph& graph = *graphs[each];
    std::map<int, WeightView> views;
    std::map<int, int> known_uses;
    for (int i = 0; i < graph.variables().size(); ++i) {
      if (graph[i].kind() == pb::Variable::STATE) views[i] = {i, false};
    }
    for (int i = 0; i < graph.size(); ++i) {
      const pb::Op& op = graph.op(i);
      const int argument = matrix_argument(op);
      if (op.arguments().empty() || op.results_size() != 1 || !op.results(0).has_variable())
        continue;
      const auto view = views.find(ir::Var(op.arguments(std::max(argument, 0))));
      if (view == views.end()) continue;
      const auto [weight, is_transposed] = view->second;
      const int dims = graph[weight].sizes_size();
      if (dims < 2 || graph[weight].sparse() || element_count(graph[weight]) == 0) continue;
      if (swaps_last_two_dims(op, dims)) {
        views[op.results(0).variable()] = {weight, !is_transposed};
      } else if (argument >= 0 && dims == matrix_dims(op)) {
        const bool depth_is_first = is_embedding(op) == is_transposed;
        MatrixReaders& matrix = found[graph[weight].name()];
        if (!matrix.readers.empty() && matrix.is_transposed != depth_is_first) continue;
        matrix.is_transposed = depth_is_first;
        matrix.readers.push_back({each, i});
      } else {
        continue;
      }
      ++known_uses[view->first];
    }
    for (const auto& [variable, view] : views) {
      if (graph.use_count(variable) != known_uses[variable])
        read_otherwise.insert(graph[view.weight].name());
    }
  }
  std::erase_if(found, [&](const auto& entry) { return read_otherwise.contains(entry.first); });
  return found;
}

}  // namespace tugline
