#include "runtime/kernels/padded_matmul.h"

#include "runtime/kernels/matmul_kernel.h"

namespace tugline {
namespace {

int64_t aligned_size(int64_t size) {
  return (size + kMatmulAlignment - 1) / kMatmulAlignment * kMatmulAlignment;
}

/// It keeps the order of the memory, since a copy that transposes is slow.
at::Tensor padded_factor(const at::Tensor& factor) {
  const int64_t rows = factor.size(0);
  const int64_t columns = factor.size(1);
  if (rows == aligned_size(rows) && columns == aligned_size(columns)) return factor;
  if (factor.stride(0) < factor.stride(1)) return padded_factor(factor.t()).t();
  at::Tensor padded = factor.new_empty({aligned_size(rows), aligned_size(columns)});
  padded.slice(0, 0, rows).slice(1, 0, columns).copy_(factor);
  padded.slice(0, rows).zero_();
  padded.slice(1, columns).zero_();
  return padded;
}

}  // namespace

at::Tensor padded_matmul(const at::Tensor& left, const at::Tensor& right) {
  const at::Tensor result = padded_factor(left).mm(padded_factor(right));
  return result.slice(0, 0, left.size(0)).slice(1, 0, right.size(1));
}

}  // namespace tugline
