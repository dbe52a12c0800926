#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace tugline {

/// Throws a capture error with `message` unless `value`, in row-major order, has the bytes
/// `expected`. Python read that value at capture, and the ops that follow depend on it.
void guard(const at::Tensor& value, const at::Tensor& expected, std::string_view message);

}  // namespace tugline
