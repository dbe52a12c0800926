#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

/// The portable ops for `mkldnn_rnn_layer` and its backward: one direction of one layer of an LSTM.
/// `input` is [steps, batch, width] whatever `batch_first` says. Without `has_biases`, the biases
/// are placeholders.
namespace tugline {

/// Returns the output, the last hidden and cell states, and a workspace. The workspace is empty, as
/// in the capture: the backward recomputes the gates from the output, for all steps at once.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> lstm_layer(
    const at::Tensor& input, const at::Tensor& input_weight, const at::Tensor& hidden_weight,
    const at::Tensor& input_bias, const at::Tensor& hidden_bias, const at::Tensor& first_hidden,
    const at::Tensor& first_cell, bool reverse, at::IntArrayRef batch_sizes, int64_t mode,
    int64_t hidden_size, int64_t layers, bool has_biases, bool bidirectional, bool batch_first,
    bool train);

/// Returns the gradients of the first seven arguments, in float32.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>
lstm_layer_backward(const at::Tensor& input, const at::Tensor& input_weight,
                    const at::Tensor& hidden_weight, const at::Tensor& input_bias,
                    const at::Tensor& hidden_bias, const at::Tensor& first_hidden,
                    const at::Tensor& first_cell, const at::Tensor& output,
                    const at::Tensor& last_hidden, const at::Tensor& last_cell,
                    const std::optional<at::Tensor>& output_gradient,
                    const std::optional<at::Tensor>& hidden_gradient,
                    const std::optional<at::Tensor>& cell_gradient, bool reverse, int64_t mode,
                    int64_t hidden_size, int64_t layers, bool has_biases, bool train,
                    bool bidirectional, at::IntArrayRef batch_sizes, bool batch_first,
                    const at::Tensor& workspace);

}  // namespace tugline
