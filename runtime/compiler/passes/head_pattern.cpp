#include "runtime/compiler/passes/head_pattern.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/ir/traits.h"

namespace tugline {
namespace {

int normalised_dim(const pb::Value& dim, const pb::Variable& tensor) {
  return static_cast<int>(dim.integer() < 0 ? dim.integer() + tensor.sizes_size() : dim.integer());
}

/// Whether the result has the first argument's elements in the same places.
bool keeps_elements(const pb::Op& op, const ir::Graph& graph) {
  if (op.type() == "aten::_to_copy") {
    const pb::Variable& result = graph[op.results(0)];
    return result.dtype().find("float") != std::string::npos &&
           result.device() == graph[op.arguments(0)].device();
  }
  return op.type() == "aten::clone" || op.type() == "aten::alias" || op.type() == "aten::detach";
}

/// Returns the literal by which the op multiplies its first argument.
std::optional<double> literal_factor(const pb::Op& op) {
  const std::string_view name = ir::base_name(op.type());
  if ((name != "mul" && name != "div") || op.arguments_size() != 2) return std::nullopt;
  const pb::Value& number = op.arguments(1);
  if (!number.has_real() && !number.has_integer()) return std::nullopt;
  const double value = number.has_real() ? number.real() : static_cast<double>(number.integer());
  if (value == 0) return std::nullopt;
  return name == "mul" ? value : 1 / value;
}

/// Returns the dimension that holds the classes in a result of a view, or -1 if none does alone.
int class_dim_after(const pb::Op& op, const ir::Graph& graph, int dim) {
  const pb::Variable& input = graph[op.arguments(0)];
  if (has_trait(op, ir::kReshape)) {
    const auto& sizes = graph[op.results(0)].sizes();
    const int64_t outer = std::reduce(input.sizes().begin(), input.sizes().begin() + dim,
                                      int64_t{1}, std::multiplies<>());
    int64_t before = 1;
    for (int i = 0; i < sizes.size(); before *= sizes[i++]) {
      if (before == outer && sizes[i] == input.sizes(dim)) return i;
    }
    return -1;
  }
  if (op.type() == "aten::permute") {
    const auto& order = op.arguments(1).list().items();
    auto is_it = [&](const pb::Value& each) { return normalised_dim(each, input) == dim; };
    return static_cast<int>(std::ranges::find_if(order, is_it) - order.begin());
  }
  const bool selects = op.type() == "aten::select.int";
  if (!selects && op.type() != "aten::slice.Tensor" && op.type() != "aten::transpose.int")
    return -1;
  const int first = normalised_dim(op.arguments(1), input);
  if (op.type() == "aten::transpose.int") {
    const int second = normalised_dim(op.arguments(2), input);
    return first == dim || second == dim ? first + second - dim : dim;
  }
  if (first == dim) return -1;
  return selects && first < dim ? dim - 1 : dim;
}

class HeadMatcher {
 public:
  HeadMatcher(const ir::Graph& graph, int loss) : graph_(graph) { found_.loss = loss; }

  std::optional<HeadPattern> run() && {
    if (!match_forward() || !match_backward() || !is_self_contained()) return std::nullopt;
    return std::move(found_);
  }

 private:
  bool match_forward() {
    const pb::Op& loss = graph_.op(found_.loss);
    if (loss.arguments(2).has_variable() || graph_[loss.arguments(1)].dtype() != "int64" ||
        !graph_.is_unchanged_from(found_.loss, loss.arguments(1))) {
      return false;
    }
    // Each op of the chain has the one before it as its first argument.
    std::vector<int> chain;
    int at = graph_.producer(loss.arguments(0));
    for (; at >= 0 && !has_trait(graph_.op(at), ir::kMatmul);
         at = graph_.producer(graph_.op(at).arguments(0))) {
      if (graph_.op(at).arguments().empty() || graph_.producer(graph_.op(at).arguments(0)) >= at)
        return false;
      chain.push_back(at);
    }
    if (at < 0 || !match_matmul(at)) return false;
    int dim = 1;
    for (const int index : chain | std::views::reverse) {
      dim = follow_forward(index, dim);
      if (dim < 0) return false;
    }
    found_.ops.insert(chain.begin(), chain.end());
    found_.ops.insert({at, found_.loss});
    return softmax_ >= 0 && dim == 1 && graph_[loss.arguments(0)].sizes_size() > 1 &&
           std::ranges::all_of(std::array{found_.hidden, found_.weight.variable, found_.bias},
                               [&](int input) { return graph_.is_unchanged_from(at, input); });
  }

  bool match_matmul(int index) {
    const pb::Op& op = graph_.op(index);
    const bool has_bias = op.type() == "aten::addmm";
    if (!has_bias && op.type() != "aten::mm") return false;
    found_.hidden = op.arguments(ir::first_factor(op)).variable();
    found_.weight = operand(op.arguments(ir::first_factor(op) + 1), true);
    const pb::Variable& weight = graph_[found_.weight.variable];
    classes_ = graph_[op.results(0)].sizes(1);
    if (weight.sparse() || graph_[found_.hidden].sparse() || !weight.symbolic_sizes().empty())
      return false;
    return !has_bias || (is_literal(op.arguments(3), 1) && is_literal(op.arguments(4), 1) &&
                         take_bias(op.arguments(0)));
  }

  bool take_bias(const pb::Value& value) {
    if (found_.bias >= 0 || !value.has_variable()) return false;
    found_.bias = value.variable();
    const pb::Variable& bias = graph_[value];
    return element_count(bias) == classes_ && !bias.sizes().empty() &&
           *bias.sizes().rbegin() == classes_ && bias.dtype() == graph_[found_.hidden].dtype();
  }

  /// Returns the dimension of the op's result that has the classes, or -1 if the op does not fit.
  int follow_forward(int index, int dim) {
    const pb::Op& op = graph_.op(index);
    if (!op.writes().empty() || op.results_size() != 1 || !op.results(0).has_variable()) return -1;
    if (keeps_elements(op, graph_)) return dim;
    const pb::Variable& input = graph_[op.arguments(0)];
    const bool are_logits = softmax_ < 0;
    if (are_logits && op.type() == "aten::_log_softmax") {
      softmax_ = index;
      return normalised_dim(op.arguments(1), input) == dim ? dim : -1;
    }
    if (const auto factor = literal_factor(op); factor && are_logits) {
      (found_.cap != 0 ? found_.cap : found_.scale) *= *factor;
      return dim;
    }
    if (are_logits && found_.cap == 0 && op.type() == "aten::tanh") {
      tanh_ = index;
      found_.cap = 1;
      return dim;
    }
    if (op.type() == "aten::add.Tensor") {
      const bool fits = are_logits && found_.scale == 1 && found_.cap == 0 &&
                        is_literal(op.arguments(2), 1) && dim == input.sizes_size() - 1 &&
                        take_bias(op.arguments(1)) && graph_[found_.bias].sizes_size() <= dim + 1;
      return fits ? dim : -1;
    }
    found_.row_steps.push_back({index, class_dim_after(op, graph_, dim)});
    return found_.row_steps.back().class_dim;
  }

  bool match_backward() {
    const pb::Op& loss = graph_.op(found_.loss);
    std::string type = loss.type();
    type.replace(type.rfind("forward"), std::string::npos, "backward");
    for (const int reader : readers(loss.arguments(0))) {
      if (graph_.op(reader).type() == type) found_.loss_gradient = reader;
    }
    if (found_.loss_gradient < 0) return true;
    const pb::Op& backward = graph_.op(found_.loss_gradient);
    if (ir::Var(backward.arguments(1)).index != loss.arguments(0).variable() ||
        backward.arguments(2).variable() != loss.arguments(1).variable()) {
      return false;
    }
    found_.ops.insert(found_.loss_gradient);
    for (const auto& [index, dim] : found_.row_steps) {
      if (!has_trait(graph_.op(index), ir::kReshape)) to_undo_.push_back(index);
    }
    return follow_backward(backward.results(0));
  }

  /// Follows the gradient of the logits to all its readers. A hook or a custom function may have
  /// put other ops there than the forward ops' own gradients.
  bool follow_backward(ir::Var gradient) {
    return std::ranges::all_of(readers(gradient), [&](int index) {
      const pb::Op& op = graph_.op(index);
      if (!found_.ops.insert(index).second) return false;
      if (op.type() == "aten::mm" || op.type() == ir::kAddMatmulOp)
        return is_undone() && match_matmul_gradient(index);
      if (ir::Var(op.arguments(0)).index != gradient.index || !op.writes().empty()) return false;
      if (op.type() == "aten::sum.dim_IntList") return match_bias_gradient(index);
      // Only the gradient of the matmul's result may have several readers.
      if (op.type() == "aten::t") return is_undone() && follow_backward(op.results(0));
      return !has_forked_ && undo(op) && follow_backward(op.results(0));
    });
  }

  bool undo(const pb::Op& op) {
    if (keeps_elements(op, graph_) || has_trait(op, ir::kReshape)) return true;
    if (const auto factor = literal_factor(op)) {
      undone_factor_ *= *factor;
      return true;
    }
    for (auto [type, forward] : {std::pair{"aten::_log_softmax_backward_data", &softmax_},
                                 std::pair{"aten::tanh_backward", &tanh_}}) {
      if (op.type() == type)
        return *forward >= 0 && graph_.producer(op.arguments(1)) == std::exchange(*forward, -1);
    }
    if (to_undo_.empty()) return false;
    const pb::Op& forward = graph_.op(to_undo_.back());
    to_undo_.pop_back();
    const std::string name = "aten::" + std::string(ir::base_name(forward.type()));
    return op.position() == forward.position() &&
           op.type() ==
               (has_trait(forward, ir::kTranspose) ? forward.type() : name + "_backward") &&
           std::ranges::equal(graph_[op.results(0)].sizes(), graph_[forward.arguments(0)].sizes());
  }

  bool has_undone_values() const {
    const double factor = found_.scale * (found_.cap != 0 ? found_.cap : 1);
    return softmax_ < 0 && tanh_ < 0 && std::abs(undone_factor_ / factor - 1) < 1e-9;
  }

  bool is_undone() {
    has_forked_ = true;
    return has_undone_values() && to_undo_.empty();
  }

  bool match_bias_gradient(int index) {
    const pb::Op& op = graph_.op(index);
    const pb::Variable& summed = graph_[op.arguments(0)];
    const auto& dims = op.arguments(1).list().items();
    auto is_last = [&](const pb::Value& dim) {
      return normalised_dim(dim, summed) == summed.sizes_size() - 1;
    };
    return std::exchange(found_.bias_gradient, index) < 0 && has_undone_values() &&
           *summed.sizes().rbegin() == classes_ && std::ranges::none_of(dims, is_last) &&
           element_count(graph_[op.results(0)]) == classes_;
  }

  bool match_matmul_gradient(int index) {
    const pb::Op& op = graph_.op(index);
    const bool adds = op.type() == ir::kAddMatmulOp;
    auto factor = [&](int side) {
      return operand(op.arguments(ir::first_factor(op) + side),
                     adds && op.arguments(ir::MatmulArgument::kTransposesLeft + side).boolean());
    };
    const MatrixOperand left = factor(0);
    const MatrixOperand right = factor(1);
    const MatrixOperand hidden = operand(found_.hidden, false);
    auto is_gradient = [&](const MatrixOperand& matrix, bool is_transposed) {
      return found_.ops.contains(graph_.producer(matrix.variable)) &&
             graph_[matrix.variable].sizes(1) == classes_ && matrix.is_transposed == is_transposed;
    };
    if (!adds && is_gradient(left, false) && is_same(right, found_.weight))
      return std::exchange(found_.hidden_gradient, index) < 0;
    found_.transposes_weight_gradient =
        is_gradient(right, false) && is_same(left, {hidden.variable, !hidden.is_transposed});
    return (found_.transposes_weight_gradient ||
            (is_gradient(left, true) && is_same(right, hidden))) &&
           std::exchange(found_.weight_gradient, index) < 0;
  }

  /// A weight's cast may be repeated for each use.
  bool is_same(const MatrixOperand& one, const MatrixOperand& other) const {
    auto source = [&](int variable) {
      const pb::Op* cast = graph_.produced_by(variable, "aten::_to_copy");
      const bool is_repeatable =
          cast != nullptr && !graph_.is_written(variable) && !graph_.is_written(cast->arguments(0));
      return is_repeatable ? cast->arguments(0).variable() : variable;
    };
    return one.is_transposed == other.is_transposed &&
           source(one.variable) == source(other.variable);
  }

  bool is_self_contained() const {
    const std::set results{found_.loss, found_.hidden_gradient, found_.weight_gradient,
                           found_.bias_gradient};
    auto is_inside = [&](int index) { return found_.ops.contains(index); };
    return std::ranges::all_of(found_.ops, [&](int index) {
      if (results.contains(index)) return true;
      const ir::Var made = graph_.op(index).results(0);
      return graph_.is_immutable(made) && !graph_.is_fetched(made) &&
             std::ranges::all_of(readers(made), is_inside);
    });
  }

  MatrixOperand operand(ir::Var matrix, bool is_transposed) const {
    while (const pb::Op* t = graph_.produced_by(matrix, "aten::t")) {
      if (graph_.is_reshaped(matrix)) break;
      matrix = t->arguments(0);
      is_transposed = !is_transposed;
    }
    return {matrix.index, is_transposed};
  }

  std::vector<int> readers(ir::Var variable) const {
    std::vector<int> found;
    const int last = std::min(graph_.last_use(variable), graph_.size() - 1);
    for (int i = graph_.producer(variable) + 1; i <= last; ++i) {
      if (std::ranges::count(inputs_of(graph_.op(i)), variable.index) > 0) found.push_back(i);
    }
    return found;
  }

  const ir::Graph& graph_;
  HeadPattern found_;
  int64_t classes_ = 0;
  // These are the forward ops whose gradients have not been met yet.
  int softmax_ = -1;
  int tanh_ = -1;
  std::vector<int> to_undo_;
  double undone_factor_ = 1;
  bool has_forked_ = false;
};

}  // namespace

std::optional<HeadPattern> match_head(const ir::Graph& graph, int loss) {
  return HeadMatcher(graph, loss).run();
}

}  // namespace tugline
