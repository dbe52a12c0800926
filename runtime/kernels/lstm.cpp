#include "runtime/kernels/lstm.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>

#include "runtime/base/error.h"

namespace tugline {
namespace {

/// oneDNN's number for the kind of cell.
constexpr int64_t kLstmMode = 2;

/// Views of the four gates, which divide the last dimension.
struct LstmGates {
  explicit LstmGates(const at::Tensor& all) {
    const std::vector<at::Tensor> parts = all.chunk(4, -1);
    input = parts[0];
    forget = parts[1];
    candidate = parts[2];
    output = parts[3];
  }

  at::Tensor input, forget, candidate, output;
};

/// Overwrites `sums`.
LstmGates activate_gates(const at::Tensor& sums) {
  LstmGates gates(sums);
  gates.candidate = gates.candidate.tanh();
  sums.sigmoid_();
  return gates;
}

/// Converts to float32, and puts the steps in the order in which they run. The reordering is its
/// own inverse.
at::Tensor in_running_order(const at::Tensor& steps, bool reverse) {
  return (reverse ? steps.flip(0) : steps).to(at::kFloat).contiguous();
}

/// Returns what the input and the biases add to the gates of all steps.
at::Tensor input_sums(const at::Tensor& steps, const at::Tensor& weight,
                      const at::Tensor& input_bias, const at::Tensor& hidden_bias,
                      bool has_biases) {
  const at::Tensor sums = steps.matmul(weight.to(at::kFloat).t());
  return has_biases ? sums.add_(input_bias.to(at::kFloat).add(hidden_bias)) : sums;
}

}  // namespace

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> lstm_layer(
    const at::Tensor& input, const at::Tensor& input_weight, const at::Tensor& hidden_weight,
    const at::Tensor& input_bias, const at::Tensor& hidden_bias, const at::Tensor& first_hidden,
    const at::Tensor& first_cell, bool reverse, at::IntArrayRef batch_sizes, int64_t mode,
    int64_t hidden_size, int64_t /*layers*/, bool has_biases, bool /*bidirectional*/,
    bool /*batch_first*/, bool /*train*/) {
  TUGLINE_CHECK(mode == kLstmMode && batch_sizes.empty(), "torch gives oneDNN only unpacked LSTMs");
  const int64_t steps = input.size(0);
  const int64_t batch = input.size(1);
  const at::Tensor sums = input_sums(in_running_order(input, reverse), input_weight, input_bias,
                                     hidden_bias, has_biases);
  const at::Tensor recurrence = hidden_weight.to(at::kFloat).t();
  const at::Tensor output = input.new_empty({steps, batch, hidden_size});
  at::Tensor hidden = first_hidden.reshape({batch, hidden_size});
  const at::Tensor cell = first_cell.reshape({batch, hidden_size}).to(at::kFloat).clone();
  for (int64_t step = 0; step < steps; ++step) {
    const LstmGates gates = activate_gates(sums[step].addmm_(hidden.to(at::kFloat), recurrence));
    cell.mul_(gates.forget).addcmul_(gates.input, gates.candidate);
    hidden = output[reverse ? steps - 1 - step : step];
    at::mul_out(hidden, gates.output, cell.tanh());
  }
  const auto like = [](const at::Tensor& first, const at::Tensor& last) {
    return first.new_empty(first.sizes()).copy_(last.reshape(first.sizes()));
  };
  return {output, like(first_hidden, hidden), like(first_cell, cell),
          input.new_empty({0}, input.options().dtype(at::kByte))};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>
lstm_layer_backward(const at::Tensor& input, const at::Tensor& input_weight,
                    const at::Tensor& hidden_weight, const at::Tensor& input_bias,
                    const at::Tensor& hidden_bias, const at::Tensor& first_hidden,
                    const at::Tensor& first_cell, const at::Tensor& output,
                    const at::Tensor& /*last_hidden*/, const at::Tensor& /*last_cell*/,
                    const std::optional<at::Tensor>& output_gradient,
                    const std::optional<at::Tensor>& hidden_gradient,
                    const std::optional<at::Tensor>& cell_gradient, bool reverse, int64_t /*mode*/,
                    int64_t hidden_size, int64_t /*layers*/, bool has_biases, bool /*train*/,
                    bool /*bidirectional*/, at::IntArrayRef /*batch_sizes*/, bool /*batch_first*/,
                    const at::Tensor& /*workspace*/) {
  const int64_t steps = input.size(0);
  const int64_t batch = input.size(1);
  const at::Tensor inputs = in_running_order(input, reverse);
  const at::Tensor recurrence = hidden_weight.to(at::kFloat);

  // Entry 0 of these is the state before the first step.
  const at::Tensor hiddens = at::cat({first_hidden.reshape({1, batch, hidden_size}).to(at::kFloat),
                                      in_running_order(output, reverse)});
  const at::Tensor cells = hiddens.new_empty(hiddens.sizes());
  const at::Tensor earlier_hiddens = hiddens.narrow(0, 0, steps).flatten(0, 1);
  const at::Tensor sums = input_sums(inputs, input_weight, input_bias, hidden_bias, has_biases);
  sums.flatten(0, 1).addmm_(earlier_hiddens, recurrence.t());
  const LstmGates gates = activate_gates(sums);
  cells[0].copy_(first_cell.reshape({batch, hidden_size}));
  cells.narrow(0, 1, steps).copy_(gates.input.mul(gates.candidate));
  for (int64_t step = 0; step < steps; ++step) {
    cells[step + 1].addcmul_(gates.forget[step], cells[step]);
  }

  // These start as the derivatives of the cell state by the first three gates' pre-activations, and
  // of the hidden state by the output gate's. The loop turns them into gradients.
  const at::Tensor tanh_cells = cells.narrow(0, 1, steps).tanh();
  const at::Tensor sum_grads =
      at::cat({at::sigmoid_backward(gates.candidate, gates.input),
               at::sigmoid_backward(cells.narrow(0, 0, steps), gates.forget),
               at::tanh_backward(gates.input, gates.candidate),
               at::sigmoid_backward(tanh_cells, gates.output)},
              2);
  const at::Tensor by_gate = sum_grads.unflatten(2, {4, hidden_size});
  const at::Tensor hidden_by_cell = at::tanh_backward(gates.output, tanh_cells);

  const auto own_copy = [&](const std::optional<at::Tensor>& gradient) {
    const at::Tensor copy = hiddens.new_zeros({batch, hidden_size});
    return gradient && gradient->defined() ? copy.copy_(gradient->reshape(copy.sizes())) : copy;
  };
  at::Tensor hidden_grad = own_copy(hidden_gradient);
  const at::Tensor cell_grad = own_copy(cell_gradient);
  const at::Tensor output_grad = output_gradient.value_or(at::Tensor());
  for (int64_t step = steps - 1; step >= 0; --step) {
    if (output_grad.defined()) hidden_grad.add_(output_grad[reverse ? steps - 1 - step : step]);
    cell_grad.addcmul_(hidden_grad, hidden_by_cell[step]);
    by_gate[step].narrow(1, 0, 3).mul_(cell_grad.unsqueeze(1));
    by_gate[step].select(1, 3).mul_(hidden_grad);
    cell_grad.mul_(gates.forget[step]);
    hidden_grad = sum_grads[step].mm(recurrence);
  }

  const at::Tensor rows = sum_grads.flatten(0, 1);
  const at::Tensor bias_grad = rows.sum(0);
  return {in_running_order(sum_grads.matmul(input_weight.to(at::kFloat)), reverse),
          rows.t().mm(inputs.flatten(0, 1)),
          rows.t().mm(earlier_hiddens),
          bias_grad,
          bias_grad.clone(),
          hidden_grad.view(first_hidden.sizes()),
          cell_grad.view(first_cell.sizes())};
}

}  // namespace tugline
