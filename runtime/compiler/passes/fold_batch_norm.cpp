#include <algorithm>
#include <map>

#include "runtime/compiler/passes/passes.h"

namespace tugline {
namespace {

// The arguments of `aten::convolution`, and of `aten::native_batch_norm`.
constexpr int kFilters = 1, kFilterBias = 2, kIsTransposed = 6;
constexpr int kScale = 1, kShift = 2, kMean = 3, kVariance = 4, kIsTraining = 5, kEpsilon = 7;

struct ConvolutionAndNorm {
  ir::MutableGraph* graph;
  pb::Op* convolution;
  int norm;
};

/// The convolution whose result only this batch norm reads, if both have constant weights.
pb::Op* convolution_before(const Module& module, ir::MutableGraph& graph, const pb::Op& norm) {
  if (norm.type() != "aten::native_batch_norm" || norm.arguments(kIsTraining).boolean()) {
    return nullptr;
  }
  // Narrower types would lose digits when the new weights are rounded.
  auto has_wide_weights = [&](const pb::Op& op, int last) {
    return std::all_of(op.arguments().begin() + 1, op.arguments().begin() + last + 1,
                       [&](const pb::Value& value) {
                         const at::Tensor* weight = module.weight(graph, value);
                         return !value.has_variable() || (weight && weight->element_size() >= 4);
                       });
  };
  pb::Op* convolution = graph.solely_produced_by(norm.arguments(0), "aten::convolution");
  const bool fits = convolution != nullptr && !convolution->arguments(kIsTransposed).boolean() &&
                    has_wide_weights(*convolution, kFilterBias) &&
                    has_wide_weights(norm, kVariance) && graph.use_count(norm.results(1)) == 0 &&
                    graph.use_count(norm.results(2)) == 0;
  return fits ? convolution : nullptr;
}

/// The filters and the bias that do the work of both ops.
std::pair<at::Tensor, at::Tensor> folded_weights(const Module& module,
                                                 const ConvolutionAndNorm& pair) {
  const pb::Op& norm = pair.graph->op(pair.norm);
  auto read = [&](const pb::Op& op, int argument) {
    const at::Tensor* weight = module.weight(*pair.graph, op.arguments(argument));
    return weight != nullptr ? weight->to(at::kDouble) : at::Tensor();
  };
  at::Tensor factor = read(norm, kVariance).add(norm.arguments(kEpsilon).real()).rsqrt();
  if (const at::Tensor scale = read(norm, kScale); scale.defined()) factor = factor.mul(scale);
  at::Tensor bias = read(norm, kMean).neg();
  if (const at::Tensor own = read(*pair.convolution, kFilterBias); own.defined()) bias.add_(own);
  bias.mul_(factor);
  if (const at::Tensor shift = read(norm, kShift); shift.defined()) bias.add_(shift);

  const at::Tensor& filters = *module.weight(*pair.graph, pair.convolution->arguments(kFilters));
  std::vector<int64_t> by_filter(filters.dim(), 1);
  by_filter[0] = -1;
  return {filters.clone().mul_(factor.view(by_filter)), bias.to(filters.scalar_type())};
}

/// A key that is equal for pairs with the same weights.
std::string fingerprint_of(const ConvolutionAndNorm& pair) {
  pb::Op weights = pair.graph->op(pair.norm);
  *weights.mutable_arguments(0) = pair.convolution->arguments(kFilters);
  *weights.add_arguments() = pair.convolution->arguments(kFilterBias);
  return pair.graph->fingerprint(weights);
}

}  // namespace

void fold_batch_norm(Module& module) {
  std::map<std::string, std::vector<ConvolutionAndNorm>> found;
  for (ir::MutableGraph& graph : module.graphs()) {
    for (int i = 0; i < graph.size(); ++i) {
      const ConvolutionAndNorm pair{&graph, convolution_before(module, graph, graph.op(i)), i};
      if (pair.convolution != nullptr) found[fingerprint_of(pair)].push_back(pair);
    }
  }
  for (const auto& [fingerprint, equals] : found) {
    const auto [filters, bias] = folded_weights(module, equals[0]);
    const std::string filters_name = module.store(filters);
    const std::string bias_name = module.store(bias);
    for (const auto& [graph, convolution, norm] : equals) {
      convolution->mutable_arguments(kFilters)->set_variable(
          module.add_variable(*graph, filters_name));
      convolution->mutable_arguments(kFilterBias)
          ->set_variable(module.add_variable(*graph, bias_name));
      *convolution->mutable_results(0) = graph->op(norm).results(0);
      graph->erase(norm);
    }
    module.release_unread_weights();
  }
}

}  // namespace tugline
