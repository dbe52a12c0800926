#include "runtime/kernels/losses.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/mse_loss_backward.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/size_limits.h"

namespace tugline {
namespace {

at::Tensor float_scalar(double number) {
  at::Tensor scalar = new_floats({});
  *scalar.mutable_data_ptr<float>() = static_cast<float>(number);
  return scalar;
}

/// Rows of logits, each with its class.
struct LabelledLogits {
  LabelledLogits(const at::Tensor& given_logits, const at::Tensor& given_target)
      : logits(given_logits.resolve_neg().contiguous()),
        target(given_target.contiguous()),
        rows(logits.size(0)),
        classes(logits.size(1)) {
    TORCH_CHECK(target.numel() == rows, "size mismatch (got input: ", logits.sizes(),
                ", target: ", target.sizes(), ")");
  }

  const float* row(int64_t index) const { return floats_of(logits) + index * classes; }
  int64_t class_of(int64_t index) const { return target.const_data_ptr<int64_t>()[index]; }

  at::Tensor logits;
  at::Tensor target;
  int64_t rows;
  int64_t classes;
};

}  // namespace

std::tuple<at::Tensor, at::Tensor, at::Tensor> cross_entropy(const at::Tensor& logits,
                                                             const at::Tensor& target,
                                                             int64_t reduction, int64_t ignored) {
  const LabelledLogits batch(logits, target);
  int64_t count = 0;
  for (int64_t i = 0; i < batch.rows; ++i) {
    const int64_t wanted = batch.class_of(i);
    if (wanted == ignored) continue;
    TORCH_CHECK_INDEX(wanted >= 0 && wanted < batch.classes, "Target ", wanted,
                      " is out of bounds.");
    ++count;
  }
  at::Tensor scales = new_floats({batch.rows, 2});
  at::Tensor losses = new_floats({batch.rows});
  float* const loss = losses.mutable_data_ptr<float>();
  parallel_for_ranges(batch.rows, batch.classes, [&](int64_t begin, int64_t end) {
    const cpu::Kernels& kernels = cpu::kernels();
    for (int64_t i = begin; i < end; ++i) {
      float* scale = scales.mutable_data_ptr<float>() + 2 * i;
      scale[0] = scale[1] = loss[i] = 0;
      if (batch.class_of(i) == ignored) continue;
      scale[0] = kernels.maximum(batch.row(i), batch.classes);
      scale[1] = kernels.exponentiate(batch.row(i), batch.classes, scale[0], 1, nullptr);
      loss[i] = scale[0] - batch.row(i)[batch.class_of(i)] + std::log(scale[1]);
    }
  });
  if (reduction != at::Reduction::None) {
    const double sum = std::accumulate(loss, loss + batch.rows, 0.0);
    losses =
        float_scalar(reduction == at::Reduction::Mean ? sum / static_cast<double>(count) : sum);
  }
  return {losses, float_scalar(static_cast<double>(count)), scales};
}

at::Tensor cross_entropy_backward(const at::Tensor& gradient, const at::Tensor& logits,
                                  const at::Tensor& target, int64_t reduction, int64_t ignored,
                                  const at::Tensor& count, const at::Tensor& scales) {
  const LabelledLogits batch(logits, target);
  const at::Tensor weights = gradient.resolve_neg().expand({batch.rows});
  const float divisor = reduction == at::Reduction::Mean ? *floats_of(count) : 1;
  at::Tensor result = new_floats(batch.logits.sizes());
  parallel_for_ranges(batch.rows, batch.classes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float* row = result.mutable_data_ptr<float>() + i * batch.classes;
      if (batch.class_of(i) == ignored) {
        std::fill_n(row, batch.classes, 0.F);
        continue;
      }
      const float weight = floats_of(weights)[i * weights.stride(0)] / divisor;
      const float* scale = floats_of(scales) + 2 * i;
      cpu::kernels().exponentiate(batch.row(i), batch.classes, scale[0], weight / scale[1], row);
      row[batch.class_of(i)] -= weight;
    }
  });
  return result;
}

at::Tensor mean_squared_error(const at::Tensor& x, const at::Tensor& target) {
  if (x.numel() > kMostSquaredErrors) return at::mse_loss(x, target, at::Reduction::Mean);
  const at::Tensor input = x.contiguous();
  const at::Tensor wanted = target.contiguous();
  const float* a = floats_of(input);
  const float* b = floats_of(wanted);
  const int64_t count = input.numel();
  // With several sums, an addition need not wait for the one before it.
  std::array<double, 4> sums{};
  for (int64_t i = 0; i < count; ++i) sums[i % 4] += (a[i] - b[i]) * (a[i] - b[i]);
  return float_scalar((sums[0] + sums[1] + sums[2] + sums[3]) / static_cast<double>(count));
}

at::Tensor mean_squared_error_backward(const at::Tensor& gradient, const at::Tensor& x,
                                       const at::Tensor& target) {
  if (x.numel() > kMostSquaredErrors)
    return at::mse_loss_backward(gradient, x, target, at::Reduction::Mean);
  const at::Tensor input = x.contiguous();
  const at::Tensor wanted = target.contiguous();
  at::Tensor result = new_floats(input.sizes());
  const float* a = floats_of(input);
  const float* b = floats_of(wanted);
  float* grads = result.mutable_data_ptr<float>();
  const int64_t count = input.numel();
  const float factor = 2 * *floats_of(gradient) / static_cast<float>(count);
  for (int64_t i = 0; i < count; ++i) grads[i] = (a[i] - b[i]) * factor;
  return result;
}

}  // namespace tugline
