#include "runtime/kernels/losses.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/mse_loss_backward.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/halves.h"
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

  /// Room for the float32 copy of a row, if that needs one.
  std::vector<float> new_buffer() const {
    return std::vector<float>(is_half(logits) ? classes : 0);
  }

  const float* row(int64_t index, std::vector<float>& buffer) const {
    if (!is_half(logits)) return floats_of(logits) + index * classes;
    cpu::kernels().widen(half_format(logits.scalar_type()), halves_of(logits) + index * classes,
                         buffer.data(), classes);
    return buffer.data();
  }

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
    std::vector<float> buffer = batch.new_buffer();
    for (int64_t i = begin; i < end; ++i) {
      float* scale = scales.mutable_data_ptr<float>() + 2 * i;
      scale[0] = scale[1] = loss[i] = 0;
      if (batch.class_of(i) == ignored) continue;
      const float* row = batch.row(i, buffer);
      scale[0] = kernels.maximum(row, batch.classes);
      scale[1] = kernels.exponentiate(row, batch.classes, scale[0], 1, nullptr);
      loss[i] = scale[0] - row[batch.class_of(i)] + std::log(scale[1]);
    }
  });
  if (reduction != at::Reduction::None) {
    const double sum = std::accumulate(loss, loss + batch.rows, 0.0);
    losses =
        float_scalar(reduction == at::Reduction::Mean ? sum / static_cast<double>(count) : sum);
  }
  const c10::ScalarType dtype = logits.scalar_type();
  return {narrowed(losses, dtype), narrowed(float_scalar(static_cast<double>(count)), dtype),
          scales};
}

at::Tensor cross_entropy_backward(const at::Tensor& gradient, const at::Tensor& logits,
                                  const at::Tensor& target, int64_t reduction, int64_t ignored,
                                  const at::Tensor& count, const at::Tensor& scales) {
  const LabelledLogits batch(logits, target);
  const at::Tensor weights = widened(gradient).expand({batch.rows});
  const float divisor = reduction == at::Reduction::Mean ? *floats_of(widened(count)) : 1;
  at::Tensor result = at::detail::empty_cpu(batch.logits.sizes(), logits.scalar_type());
  parallel_for_ranges(batch.rows, batch.classes, [&](int64_t begin, int64_t end) {
    std::vector<float> buffer = batch.new_buffer();
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i * batch.classes;
      float* row = is_half(result) ? buffer.data() : result.mutable_data_ptr<float>() + first;
      if (batch.class_of(i) == ignored) {
        std::fill_n(row, batch.classes, 0.F);
      } else {
        const float weight = floats_of(weights)[i * weights.stride(0)] / divisor;
        const float* scale = floats_of(scales) + 2 * i;
        cpu::kernels().exponentiate(batch.row(i, buffer), batch.classes, scale[0],
                                    weight / scale[1], row);
        row[batch.class_of(i)] -= weight;
      }
      if (is_half(result)) {
        cpu::kernels().narrow(half_format(result.scalar_type()), row, halves_of(result) + first,
                              batch.classes);
      }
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
