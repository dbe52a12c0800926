#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace tugline {

/// Runs a small program on tensors of equal sizes, a block at a time, so that its steps
/// stay in the L1 cache. Values are numbered: the inputs, the constants, then the steps' results. A
/// step is three numbers: a `cpu::Operation` and its two operands. `outputs` names the steps'
/// results to return. `dtypes` has a `c10::ScalarType` for each value. Steps compute in float32,
/// and are rounded to their dtype.
std::vector<at::Tensor> elementwise(at::TensorList inputs, at::ArrayRef<double> constants,
                                    c10::IntArrayRef steps, c10::IntArrayRef outputs,
                                    c10::IntArrayRef dtypes);

}  // namespace tugline
