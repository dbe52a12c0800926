#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <optional>

#include "runtime/compiler/passes/passes.h"

namespace tugline {
namespace {

/// Coefficients, by the powers of x and of s(x), which is the sigmoid curve inside a GELU.
using Coefficients = std::map<std::pair<int, int>, double>;

/// A variable's value as a polynomial.
struct Polynomial {
  /// The variable x. A literal has none.
  std::optional<int> x;
  Coefficients terms;
  /// Which curve s is, as `aten::gelu` names it. Empty if there is none.
  std::string approximation = {};
};

constexpr size_t kMostTerms = 4;

/// Models give the constants to seven digits or more.
bool is_close(const Coefficients& terms, const Coefficients& wanted) {
  return std::ranges::equal(terms, wanted, [](const auto& a, const auto& b) {
    return a.first == b.first && std::abs(a.second - b.second) <= 1e-7 * b.second;
  });
}

std::optional<Polynomial> combine(const Polynomial& a, const Polynomial& b, bool multiplies) {
  const bool curves_differ =
      !a.approximation.empty() && !b.approximation.empty() && a.approximation != b.approximation;
  if ((a.x && b.x && a.x != b.x) || curves_differ) return std::nullopt;
  Polynomial result{a.x ? a.x : b.x, multiplies ? Coefficients{} : a.terms,
                    std::max(a.approximation, b.approximation)};
  for (const auto& [powers, factor] : b.terms) {
    if (multiplies) {
      for (const auto& [more, other] : a.terms) {
        result.terms[{powers.first + more.first, powers.second + more.second}] += factor * other;
      }
    } else {
      result.terms[powers] += factor;
    }
  }
  const auto [x_power, s_power] = result.terms.rbegin()->first;
  if (result.terms.size() > kMostTerms || x_power > 3 || s_power > 1) return std::nullopt;
  return result;
}

class Polynomials {
 public:
  /// Returns the polynomial of the op's result, if it has one. Call it for the ops in order.
  const Polynomial* learn(const pb::Op& op) {
    const std::optional<Polynomial> polynomial = of_result(op);
    return polynomial ? &(known_[op.results(0).variable()] = *polynomial) : nullptr;
  }

  void forget(int variable) { known_.erase(variable); }

 private:
  std::optional<Polynomial> of(const pb::Value& value) const {
    if (value.has_real()) return Polynomial{{}, {{{0, 0}, value.real()}}};
    if (value.has_integer())
      return Polynomial{{}, {{{0, 0}, static_cast<double>(value.integer())}}};
    if (!value.has_variable()) return std::nullopt;
    const auto found = known_.find(value.variable());
    return found != known_.end() ? found->second : Polynomial{value.variable(), {{{1, 0}, 1.0}}};
  }

  std::optional<Polynomial> of_result(const pb::Op& op) const {
    const std::string& type = op.type();
    const auto a = op.arguments().empty() ? std::nullopt : of(op.arguments(0));
    if (!a || !a->x) return std::nullopt;
    const double slope = std::sqrt(2 / std::numbers::pi);
    if (type == "aten::tanh" && is_close(a->terms, {{{1, 0}, slope}, {{3, 0}, slope * 0.044715}})) {
      return Polynomial{a->x, {{{0, 1}, 1.0}}, "tanh"};
    }
    if (type == "aten::erf" && is_close(a->terms, {{{1, 0}, 1 / std::numbers::sqrt2}})) {
      return Polynomial{a->x, {{{0, 1}, 1.0}}, "none"};
    }
    const auto b = op.arguments_size() < 2 ? std::nullopt : of(op.arguments(1));
    if (!b) return std::nullopt;
    if (type == "aten::mul.Tensor") return combine(*a, *b, true);
    if (type == "aten::add.Tensor" && is_literal(op.arguments(2), 1)) return combine(*a, *b, false);
    if (type == "aten::div.Tensor" && !b->x) {
      return combine(*a, {{}, {{{0, 0}, 1 / b->terms.begin()->second}}}, true);
    }
    if (type == "aten::pow.Tensor_Scalar" && is_literal(op.arguments(1), 3)) {
      const auto square = combine(*a, *a, true);
      return square ? combine(*square, *a, true) : std::nullopt;
    }
    return std::nullopt;
  }

  std::map<int, Polynomial> known_;
};

}  // namespace

void recognise_gelu(ir::MutableGraph& graph) {
  auto is_usable = [&](int index) {
    return graph.is_immutable(index) && graph[index].dtype() == "float32";
  };
  Polynomials polynomials;
  for (pb::Op& op : graph.ops()) {
    if (!std::ranges::all_of(variables_of(op), is_usable)) continue;
    const Polynomial* found = polynomials.learn(op);
    if (found == nullptr || !is_close(found->terms, {{{1, 0}, 0.5}, {{1, 1}, 0.5}})) continue;
    pb::Value approximation;
    approximation.set_text(found->approximation);
    ir::Builder::replace(op, "aten::gelu", {variable_value(*found->x), approximation});
    polynomials.forget(op.results(0).variable());
  }
}

}  // namespace tugline
