#include "runtime/kernels/sharded_losses.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <limits>

#include "runtime/kernels/collectives.h"
#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

at::ScalarType dtype_of_sums(const at::Tensor& scores) {
  return c10::promoteTypes(scores.scalar_type(), at::kFloat);
}

bool has_simd_rows(const at::Tensor& scores) {
  return scores.is_cpu() && scores.scalar_type() == at::kFloat && scores.dim() == 2 &&
         scores.is_contiguous() && !scores.is_neg() && cpu::are_fast();
}

/// Returns on `dim` the maximum of this rank's logits, and their sum of `exp(logit - maximum)`. The
/// maximum is finite even if all of them are masked with minus infinity.
at::Tensor own_scales(const at::Tensor& logits, int64_t dim) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  if (dim != 1 || !has_simd_rows(logits)) {
    const at::Tensor maximum = logits.amax(dim, true).to(dtype_of_sums(logits)).clamp_min(kLowest);
    return at::cat({maximum, (logits - maximum).exp_().sum(dim, true)}, dim);
  }
  const int64_t width = logits.size(1);
  at::Tensor scales = new_floats({logits.size(0), 2});
  parallel_for_ranges(logits.size(0), width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float* row = floats_of(logits) + i * width;
      float* scale = scales.mutable_data_ptr<float>() + 2 * i;
      scale[0] = std::max(cpu::kernels().maximum(row, width), kLowest);
      scale[1] = cpu::kernels().exponentiate(row, width, scale[0], 1, nullptr);
    }
  });
  return scales;
}

/// Takes the ranks' `own_scales`, stacked on a new dim 0. Returns the maximum and the sum of all.
std::pair<at::Tensor, at::Tensor> combined_scales(const at::Tensor& stacked, int64_t dim) {
  const at::Tensor maxima = stacked.narrow(dim + 1, 0, 1);
  const at::Tensor maximum = maxima.amax(0);
  return {maximum, ((maxima - maximum).exp_() * stacked.narrow(dim + 1, 1, 1)).sum(0)};
}

/// What a rank knows of each row's class. All tensors have a dim 1 of size 1.
struct ShardTargets {
  ShardTargets(const at::Tensor& scores, const at::Tensor& target,
               const std::optional<at::Tensor>& weights, int64_t ignored, int64_t first)
      : is_ignored(target.unsqueeze(1).eq(ignored)),
        wanted(target.to(at::kLong).unsqueeze(1).masked_fill(is_ignored, 0)),
        column((wanted - first).clamp_(0, scores.size(1) - 1)),
        is_foreign(column.ne(wanted - first)) {
    weight = is_ignored.logical_not().to(dtype_of_sums(scores));
    if (weights && weights->defined())
      weight *= weights->take(wanted.clamp(0, weights->numel() - 1));
  }

  at::Tensor is_ignored;
  at::Tensor wanted;
  at::Tensor column;
  at::Tensor is_foreign;
  at::Tensor weight;
};

void check_classes(const at::Tensor& wanted, int64_t classes) {
  const at::Tensor is_known = wanted.ge(0).logical_and_(wanted.lt(classes));
  if (!wanted.is_cpu()) return at::_assert_async(is_known.all(), "A target is out of bounds.");
  TORCH_CHECK_INDEX(is_known.all().item<bool>(), "Target ",
                    wanted.masked_select(is_known.logical_not())[0].item<int64_t>(),
                    " is out of bounds.");
}

/// Returns `exp(logits - maximum) * factor`, where the last two have a number for each row.
at::Tensor scaled_exponentials(const at::Tensor& logits, const at::Tensor& maximum,
                               const at::Tensor& factor) {
  if (!has_simd_rows(logits)) return (logits - maximum).exp_().mul_(factor).contiguous();
  const int64_t width = logits.size(1);
  at::Tensor result = new_floats(logits.sizes());
  parallel_for_ranges(logits.size(0), width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      cpu::kernels().exponentiate(
          floats_of(logits) + i * width, width, floats_of(maximum)[i * maximum.stride(0)],
          floats_of(factor)[i * factor.stride(0)], result.mutable_data_ptr<float>() + i * width);
    }
  });
  return result;
}

/// This and its backward op have the arguments of ATen's. Both are collectives.
at::Tensor sharded_log_softmax(const at::Tensor& logits, int64_t dim, bool half_to_float) {
  dim = c10::maybe_wrap_dim(dim, logits.dim());
  const auto [maximum, sum] = combined_scales(stack_of_ranks(own_scales(logits, dim)), dim);
  const at::Tensor scores = (logits - maximum).sub_(sum.log());
  return scores.to(half_to_float ? at::kFloat : logits.scalar_type()).contiguous();
}

at::Tensor sharded_log_softmax_backward(const at::Tensor& gradient, const at::Tensor& scores,
                                        int64_t dim, at::ScalarType dtype) {
  const at::ScalarType wide = dtype_of_sums(scores);
  const at::Tensor sum = all_reduce(gradient.sum(dim, true, wide));
  return scores.to(wide).exp().mul_(-sum).add_(gradient).to(dtype).contiguous();
}

/// As `nll_loss_forward`, and a collective. Dim 1 of `scores` has the classes from `first` on, of
/// `classes` in all. If they `are_logits`, the third result has on its dim 1 each row's maximum and
/// its sum of `exp(logit - maximum)`.
std::tuple<at::Tensor, at::Tensor, at::Tensor> sharded_nll_loss(
    const at::Tensor& scores, const at::Tensor& target, const std::optional<at::Tensor>& weights,
    int64_t reduction, int64_t ignored, int64_t first, int64_t classes, bool are_logits) {
  const ShardTargets targets(scores, target, weights, ignored, first);
  check_classes(targets.wanted, classes);
  const at::Tensor own = scores.gather(1, targets.column)
                             .to(dtype_of_sums(scores))
                             .masked_fill_(targets.is_foreign, 0);
  at::Tensor losses;
  at::Tensor scales;
  if (are_logits) {
    const at::Tensor stacked = stack_of_ranks(at::cat({own_scales(scores, 1), own}, 1));
    const auto [maximum, sum] = combined_scales(stacked, 1);
    losses = maximum - stacked.narrow(2, 2, 1).sum(0) + sum.log();
    scales = at::cat({maximum, sum}, 1);
  } else {
    losses = -all_reduce(own);
  }
  losses = losses.mul_(targets.weight).masked_fill_(targets.is_ignored, 0).squeeze(1);
  const at::Tensor total_weight = targets.weight.sum();
  if (reduction != at::Reduction::None) losses = losses.sum();
  if (reduction == at::Reduction::Mean) losses /= total_weight;
  return {losses.to(scores.scalar_type()), total_weight.to(scores.scalar_type()), scales};
}

/// As `nll_loss_backward`. With that third result as `scales`, it returns the logits' gradient.
at::Tensor sharded_nll_loss_backward(const at::Tensor& gradient, const at::Tensor& scores,
                                     const at::Tensor& target,
                                     const std::optional<at::Tensor>& weights, int64_t reduction,
                                     int64_t ignored, const at::Tensor& total_weight, int64_t first,
                                     const std::optional<at::Tensor>& scales) {
  const ShardTargets targets(scores, target, weights, ignored, first);
  at::Tensor factor = targets.weight * (gradient.dim() > 0 ? gradient.unsqueeze(1) : gradient);
  if (reduction == at::Reduction::Mean) factor /= total_weight;
  factor.masked_fill_(targets.is_ignored, 0);
  const at::Tensor result =
      scales && scales->defined()
          ? scaled_exponentials(scores, scales->narrow(1, 0, 1), factor / scales->narrow(1, 1, 1))
          : factor.new_zeros(scores.sizes());
  // Each row has one column, so a scatter needs no atomic additions.
  const at::Tensor of_class =
      result.gather(1, targets.column).sub_(factor.masked_fill(targets.is_foreign, 0));
  return result.scatter_(1, targets.column, of_class).to(scores.scalar_type());
}

}  // namespace

void define_sharded_losses(torch::Library& ops) {
  ops.def("sharded_log_softmax(Tensor logits, int dim, bool half_to_float) -> Tensor",
          &sharded_log_softmax);
  ops.def(
      "sharded_log_softmax_backward(Tensor gradient, Tensor scores, int dim, ScalarType dtype) -> "
      "Tensor",
      &sharded_log_softmax_backward);
  ops.def(
      "sharded_nll_loss(Tensor scores, Tensor target, Tensor? weights, int reduction, int ignored, "
      "int first, int classes, bool are_logits) -> (Tensor, Tensor, Tensor)",
      &sharded_nll_loss);
  ops.def(
      "sharded_nll_loss_backward(Tensor gradient, Tensor scores, Tensor target, Tensor? weights, "
      "int reduction, int ignored, Tensor total_weight, int first, Tensor? scales) -> Tensor",
      &sharded_nll_loss_backward);
}

}  // namespace tugline
