#include "runtime/kernels/head_loss.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "runtime/base/error.h"
#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/matmul.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/size_limits.h"

namespace tugline {
namespace {

/// The labels of some rows of logits, and where their losses go.
struct LabelledRows {
  at::Tensor target;
  /// What each row's loss counts for in the gradient. It is undefined if no gradient is wanted.
  at::Tensor weights;
  at::Tensor losses;

  LabelledRows slice(int64_t begin, int64_t end) const {
    return {target.slice(0, begin, end), weights.defined() ? weights.slice(0, begin, end) : weights,
            losses.slice(0, begin, end)};
  }
};

/// Fills in the losses of rows of which none is ignored, and turns the logits into their gradient.
void differentiate_on_cpu(const at::Tensor& logits, const LabelledRows& rows) {
  const at::Tensor floats = logits.to(at::kFloat);
  const int64_t classes = floats.size(1);
  float* const first = floats.mutable_data_ptr<float>();
  float* const losses = rows.losses.mutable_data_ptr<float>();
  parallel_for_ranges(floats.size(0), classes, [&](int64_t begin, int64_t end) {
    const cpu::Kernels& kernels = cpu::kernels();
    for (int64_t i = begin; i < end; ++i) {
      float* const row = first + i * classes;
      const int64_t wanted = rows.target.const_data_ptr<int64_t>()[i];
      const float largest = kernels.maximum(row, classes);
      const float sum = kernels.exponentiate(row, classes, largest, 1, nullptr);
      losses[i] = largest - row[wanted] + std::log(sum);
      if (!rows.weights.defined()) continue;
      const float weight = floats_of(rows.weights)[i];
      kernels.exponentiate(row, classes, largest, weight / sum, row);
      row[wanted] -= weight;
    }
  });
  if (rows.weights.defined() && !floats.is_same(logits)) logits.copy_(floats);
}

/// The same by libtorch's kernels, none of which makes the host wait for a GPU.
void differentiate_anywhere(at::Tensor logits, const LabelledRows& rows, int64_t ignored) {
  const at::Tensor scores = logits.log_softmax(1, rows.losses.scalar_type());
  rows.losses.copy_(at::nll_loss(scores, rows.target, {}, at::Reduction::None, ignored));
  if (!rows.weights.defined()) return;
  const at::Tensor is_ignored = rows.target.eq(ignored);
  const at::Tensor classes = rows.target.masked_fill(is_ignored, 0).unsqueeze(1);
  scores.exp_().scatter_(1, classes, scores.gather(1, classes).sub_(1));
  at::mul_out(logits, scores, rows.weights.masked_fill(is_ignored, 0).unsqueeze(1));
}

/// Returns the places of the targets that are not ignored, or an undefined tensor if that is all.
at::Tensor counted_targets(const at::Tensor& target, int64_t ignored, int64_t classes) {
  at::Tensor places = target.new_empty({target.numel()});
  int64_t count = 0;
  for (int64_t i = 0; i < target.numel(); ++i) {
    const int64_t wanted = target.const_data_ptr<int64_t>()[i];
    if (wanted == ignored) continue;
    TORCH_CHECK_INDEX(wanted >= 0 && wanted < classes, "Target ", wanted, " is out of bounds.");
    places.mutable_data_ptr<int64_t>()[count++] = i;
  }
  return count == target.numel() ? at::Tensor() : places.slice(0, 0, count);
}

/// The head, and the gradients that its chunks add to. A gradient is undefined if it is not wanted.
struct ChunkedHead {
  const at::Tensor& hidden;
  const at::Tensor& weight;
  std::optional<at::Tensor> bias;
  double scale;
  double cap;
  int64_t ignored;
  bool transposes_sum;
  int64_t kernel;
  /// The row of `hidden` for each label, unless they correspond in order.
  at::Tensor sources = {};
  at::Tensor hidden_gradient = {};
  at::Tensor weight_gradient = {};
  at::Tensor bias_gradient = {};

  /// A CPU has dropped its ignored rows, which a GPU could do only by waiting for the host.
  bool skips_rows() const { return hidden.is_cpu() && hidden.scalar_type() != at::kDouble; }

  void run(const LabelledRows& all, int64_t begin, int64_t end) const {
    const LabelledRows rows = all.slice(begin, end);
    const at::Tensor places = sources.defined() ? sources.slice(0, begin, end) : sources;
    const at::Tensor inputs =
        places.defined() ? hidden.index_select(0, places) : hidden.slice(0, begin, end);
    at::Tensor logits = strided_matmul(bias, inputs, weight, false, true, kernel).contiguous();
    if (scale != 1) logits.mul_(scale);
    at::Tensor bounded;
    if (cap != 0) {
      bounded = logits.tanh_();
      logits = bounded.mul(cap);
    }
    skips_rows() ? differentiate_on_cpu(logits, rows)
                 : differentiate_anywhere(logits, rows, ignored);
    if (!rows.weights.defined()) return;
    if (cap != 0) at::tanh_backward_out(logits, logits, bounded);

    if (hidden_gradient.defined()) {
      const at::Tensor part = strided_matmul(std::nullopt, logits, weight, false, false, kernel);
      places.defined() ? hidden_gradient.index_copy_(0, places, part)
                       : hidden_gradient.slice(0, begin, end).copy_(part);
    }
    if (bias_gradient.defined())
      bias_gradient.add_(logits.sum(0, false, rows.losses.scalar_type()));
    if (!weight_gradient.defined()) return;
    accumulate_matmul(weight_gradient, transposes_sum ? inputs : logits,
                      transposes_sum ? logits : inputs, true, false, kernel);
  }
};

}  // namespace

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> head_loss(
    const at::Tensor& hidden, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
    const at::Tensor& target, const std::optional<at::Tensor>& rows, double scale, double cap,
    int64_t reduction, int64_t ignored, c10::ScalarType dtype,
    const std::optional<at::Tensor>& gradient, const std::optional<at::Tensor>& count,
    std::array<bool, 3> wanted, const std::optional<at::Tensor>& weight_sum, bool transposes_sum,
    int64_t kernel) {
  const int64_t total = rows ? rows->numel() : hidden.size(0);
  TORCH_CHECK(target.numel() == total, "size mismatch (got ", total,
              " rows of logits, target: ", target.sizes(), ")");
  const auto precise = hidden.options().dtype(c10::promoteTypes(hidden.scalar_type(), at::kFloat));
  ChunkedHead head{hidden, weight, bias, scale, cap, ignored, transposes_sum, kernel};
  if (bias) head.bias = bias->reshape(-1);
  if (rows) head.sources = rows->reshape(-1);

  LabelledRows labels{target.reshape(-1).contiguous(), {}, {}};
  if (gradient) {
    labels.weights = gradient->to(precise).mul(scale * (cap != 0 ? cap : 1));
    if (count) labels.weights = labels.weights.div(*count);
    labels.weights = labels.weights.expand(target.sizes()).reshape(-1).contiguous();
  }
  const at::Tensor counted =
      head.skips_rows() ? counted_targets(labels.target, ignored, weight.size(0)) : at::Tensor();
  if (counted.defined()) {
    labels.target = labels.target.index_select(0, counted);
    if (gradient) labels.weights = labels.weights.index_select(0, counted);
    head.sources = rows ? head.sources.index_select(0, counted) : counted;
  }
  const int64_t length = labels.target.numel();
  labels.losses = at::zeros({length}, precise);

  if (wanted[0]) head.hidden_gradient = hidden.new_zeros(hidden.sizes());
  if (wanted[1]) {
    head.weight_gradient = weight_sum
                               ? *weight_sum
                               : at::zeros((transposes_sum ? weight.t() : weight).sizes(), precise);
  }
  if (wanted[2]) head.bias_gradient = at::zeros({weight.size(0)}, precise);
  const int64_t step = head_chunk_rows(length, hidden.size(1), !hidden.is_cpu());
  try {
    for (int64_t begin = 0; begin < length; begin += step)
      head.run(labels, begin, std::min(begin + step, length));
  } catch (const c10::OutOfMemoryError& error) {
    // The executor would try again, and add the first chunks to the sum twice.
    throw Error(pb::Failure::OP, brief_message(error));
  }

  at::Tensor loss = labels.losses;
  if (reduction != at::Reduction::None) {
    loss = loss.sum();
    if (reduction == at::Reduction::Mean) loss = loss.div(labels.target.ne(ignored).sum());
  } else {
    if (counted.defined()) loss = at::zeros({total}, precise).index_copy_(0, counted, loss);
    loss = loss.view(target.sizes());
  }
  return {loss.to(dtype), head.hidden_gradient, weight_sum ? at::Tensor() : head.weight_gradient,
          head.bias_gradient};
}

at::Tensor row_indices(const at::Tensor& matrix) {
  return at::arange(matrix.size(0), matrix.options().dtype(at::kLong)).unsqueeze(1);
}

}  // namespace tugline
