#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace tugline {

/// Runs a small program on float32 tensors of equal sizes, a block at a time, so that its steps
/// stay in the L1 cache. Values are numbered: the inputs, the constants, then the steps' results. A
/// step is three numbers: a `cpu::Operation` and its two operands. `outputs` names the steps'
/// results to return.
std::vector<at::Tensor> elementwise(at::TensorList inputs, at::ArrayRef<double> constants,
                                    c10::IntArrayRef steps, c10::IntArrayRef outputs);

}  // namespace tugline
