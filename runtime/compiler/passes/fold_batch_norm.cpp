#include <algorithm>
#include <map>

#include "runtime/compiler/passes/freezing_passes.h"

namespace tugline {
namespace {

// The arguments of `aten::convolution`, and of `aten::native_batch_norm`.
constexpr int kFilters = 1, kFilterBias = 2, kIsTransposed = 6;
constexpr int kScale = 1, kShift = 2, kMean = 3, kVariance = 4, kIsTraining = 5, kEpsilon = 7;

struct NormedConvolution {
  const Draft* draft;
  pb::Op* convolution;
  pb::Op* norm;
};

/// Narrower types would lose digits when the new weights are rounded.
bool has_wide_weights(const Draft& draft, const pb::Op& op, int last) {
  return std::all_of(op.arguments().begin() + 1, op.arguments().begin() + last + 1,
                     [&](const pb::Value& value) {
                       const at::Tensor* weight = draft.weight(value);
                       return !value.has_variable() || (weight && weight->element_size() >= 4);
                     });
}

/// The convolution whose result only this batch norm reads, if both have constant weights.
pb::Op* convolution_before(const Draft& draft, const pb::Op& norm) {
  if (norm.type() != "aten::native_batch_norm" || norm.arguments(kIsTraining).boolean()) {
    return nullptr;
  }
  pb::Op* source = draft.sole_source(norm.arguments(0));
  const bool fits = source != nullptr && source->type() == "aten::convolution" &&
                    !source->arguments(kIsTransposed).boolean() &&
                    has_wide_weights(draft, *source, kFilterBias) &&
                    has_wide_weights(draft, norm, kVariance) && draft.is_unread(norm.results(1)) &&
                    draft.is_unread(norm.results(2));
  return fits ? source : nullptr;
}

/// The filters and the bias that do the work of both ops.
std::pair<at::Tensor, at::Tensor> normed_weights(const NormedConvolution& pair) {
  auto read = [&](const pb::Op* op, int argument) {
    const at::Tensor* weight = pair.draft->weight(op->arguments(argument));
    return weight != nullptr ? weight->to(at::kDouble) : at::Tensor();
  };
  at::Tensor factor = read(pair.norm, kVariance).add(pair.norm->arguments(kEpsilon).real()).rsqrt();
  if (const at::Tensor scale = read(pair.norm, kScale); scale.defined()) factor = factor.mul(scale);
  at::Tensor bias = read(pair.norm, kMean).neg();
  if (const at::Tensor own = read(pair.convolution, kFilterBias); own.defined()) bias.add_(own);
  bias.mul_(factor);
  if (const at::Tensor shift = read(pair.norm, kShift); shift.defined()) bias.add_(shift);

  const at::Tensor& filters = *pair.draft->weight(pair.convolution->arguments(kFilters));
  std::vector<int64_t> by_filter(filters.dim(), 1);
  by_filter[0] = -1;
  return {filters.clone().mul_(factor.view(by_filter)), bias.to(filters.scalar_type())};
}

/// Equal for pairs with the same weights.
std::string fingerprint_of(const NormedConvolution& pair) {
  pb::Op weights = *pair.norm;
  *weights.mutable_arguments(0) = pair.convolution->arguments(kFilters);
  *weights.add_arguments() = pair.convolution->arguments(kFilterBias);
  return pair.draft->fingerprint(weights);
}

}  // namespace

void fold_batch_norm(Drafts& drafts) {
  std::map<std::string, std::vector<NormedConvolution>> found;
  for (const Draft& draft : drafts) {
    for (pb::Op& op : draft.ops()) {
      const NormedConvolution pair{&draft, convolution_before(draft, op), &op};
      if (pair.convolution != nullptr) found[fingerprint_of(pair)].push_back(pair);
    }
  }
  for (const auto& [fingerprint, equals] : found) {
    const auto [filters, bias] = normed_weights(equals[0]);
    const std::string filters_name = drafts.store(filters);
    const std::string bias_name = drafts.store(bias);
    for (const auto& [draft, convolution, norm] : equals) {
      *convolution->mutable_arguments(kFilters) = draft->add_weight(filters_name);
      *convolution->mutable_arguments(kFilterBias) = draft->add_weight(bias_name);
      *convolution->mutable_results(0) = norm->results(0);
      norm->Clear();
    }
    drafts.release_unread();
  }
}

}  // namespace tugline
