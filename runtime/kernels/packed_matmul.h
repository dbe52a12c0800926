#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "runtime/kernels/encoded_matrix.h"

/// Matmuls in float32 with a constant weight that is packed once, in its own encoding. A BLAS would
/// repack the whole weight in every call, and would round a row differently in each batch.
///
/// `panels` has the bytes of `cpu::Panels`, as [..., panel, byte]. A `layout` is the depth, the
/// columns, the encoding and the depth of a group.
namespace tugline {

using cpu::Activation;

class Pages;

/// False if `TUGLINE_MATMUL` names a library, which then multiplies the float32 matrices.
bool packs_float32();

std::vector<int64_t> packed_layout(const EncodedMatrix& matrix);

/// Packs matrices next to each other, so that small ones get huge pages too. The tensors that it
/// returns keep all of that memory alive.
class MatrixPacker {
 public:
  /// `capacity` is the sum of `bytes_for` over the matrices that it will pack.
  explicit MatrixPacker(int64_t capacity, int64_t width = cpu::kernels().panel_width);
  static int64_t bytes_for(const EncodedMatrix& matrix, int64_t width = cpu::kernels().panel_width);

  /// Returns the panels.
  at::Tensor pack(const EncodedMatrix& matrix);

 private:
  std::shared_ptr<Pages> pages_;
  int64_t width_;
  int64_t used_ = 0;
};

/// `activation(rows @ matrix + bias).view(sizes) + addend`. `addend_is_first` swaps the operands of
/// that sum, whose order decides the result's strides. With `factor_panels`, which have the same
/// layout, the activation's result is first multiplied by `rows @` that matrix. The leading
/// dimensions of `rows` count as one.
at::Tensor packed_matmul(const at::Tensor& rows, const at::Tensor& panels, at::IntArrayRef layout,
                         const std::optional<at::Tensor>& bias, int64_t activation,
                         at::OptionalIntArrayRef sizes, const std::optional<at::Tensor>& addend,
                         bool addend_is_first, const std::optional<at::Tensor>& factor_panels);

/// `(rows @ matrix + bias).view(sizes)` for several matrices. Their layouts follow one another, and
/// so do their sizes, which are equally many for each.
std::vector<at::Tensor> packed_matmuls(const at::Tensor& rows, at::TensorList panels,
                                       at::IntArrayRef layouts,
                                       const c10::List<std::optional<at::Tensor>>& biases,
                                       at::IntArrayRef sizes);

/// `_grouped_mm`: each matrix of the stack multiplies the next rows, up to its entry in `ends`.
at::Tensor packed_grouped_matmul(const at::Tensor& rows, const at::Tensor& panels,
                                 at::IntArrayRef layout, const at::Tensor& ends);

/// `embedding(matrix.t(), indices)`, for an embedding that is tied to a packed weight.
at::Tensor packed_lookup(const at::Tensor& panels, at::IntArrayRef layout,
                         const at::Tensor& indices);

}  // namespace tugline
