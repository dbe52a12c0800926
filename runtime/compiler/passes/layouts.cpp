#include "runtime/compiler/passes/layouts.h"

#include <algorithm>
#include <ranges>

namespace tugline {

bool has_dynamic_size(const pb::Variable& variable, int dim) {
  return dim < variable.symbolic_sizes_size() &&
         variable.symbolic_sizes(dim).find_first_not_of("0123456789") != std::string::npos;
}

bool has_dynamic_size(const pb::Variable& variable) {
  return std::ranges::any_of(std::views::iota(0, variable.sizes_size()),
                             [&](int dim) { return has_dynamic_size(variable, dim); });
}

bool have_equal_sizes(const pb::Variable& a, const pb::Variable& b) {
  const bool is_static = !has_dynamic_size(a) && !has_dynamic_size(b);
  return std::ranges::equal(a.sizes(), b.sizes()) &&
         (is_static || std::ranges::equal(a.symbolic_sizes(), b.symbolic_sizes()));
}

std::vector<int64_t> example_strides(const pb::Variable& variable) {
  for (int dim = 0; dim < variable.sizes_size(); ++dim) {
    // The stride of a single element does not tell where a longer dimension would lie.
    if (has_dynamic_size(variable, dim) && variable.sizes(dim) < 2) return {};
  }
  const auto& known = variable.strides().empty() ? variable.example_strides() : variable.strides();
  return {known.begin(), known.end()};
}

bool is_row_major(const pb::Variable& variable) {
  const std::vector<int64_t> strides = example_strides(variable);
  if (variable.sparse() || std::ssize(strides) != variable.sizes_size()) return false;
  int64_t elements = 1;
  for (int dim = variable.sizes_size() - 1; dim >= 0; --dim) {
    if (strides[dim] != elements) return false;
    elements *= variable.sizes(dim);
  }
  return elements > 0;
}

bool is_row_major_float(const ir::Graph& graph, ir::Var variable) {
  return graph.is_float(variable) && is_row_major(graph[variable]);
}

}  // namespace tugline
