#include "runtime/kernels/fast_library.h"

#include <torch/library.h>

#include "runtime/kernels/batch_norm.h"
#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/encoded_matrix.h"
#include "runtime/kernels/head_loss.h"
#include "runtime/kernels/im2col.h"
#include "runtime/kernels/losses.h"
#include "runtime/kernels/matmul.h"
#include "runtime/kernels/max_pool.h"
#include "runtime/kernels/packed_matmul.h"
#include "runtime/kernels/row_sums.h"
#include "runtime/kernels/short_attention.h"

namespace tugline {

void define_fast_kernels(torch::Library& library) {
  library.def(
      "matmul(Tensor? bias, Tensor left, Tensor right, bool transposes_left, "
      "bool transposes_right, int kernel) -> Tensor",
      &strided_matmul);
  library.def(
      "matmul_relu(Tensor? bias, Tensor left, Tensor right, bool transposes_left, "
      "bool transposes_right, int kernel, Tensor? gate) -> Tensor",
      &strided_matmul_relu);
  library.def(
      "add_matmul_(Tensor(a!) sum, Tensor left, Tensor right, bool transposes_left, "
      "bool transposes_right, int kernel) -> ()",
      &accumulate_matmul);
  library.def("add_all_rows_(Tensor(a!) sum, Tensor rows) -> ()", &add_all_rows);
  library.def("add_to_rows_(Tensor(a!) table, Tensor rows, Tensor indices, int padding) -> ()",
              &add_to_rows);
  library.def("im2col(Tensor images, int[8] window) -> Tensor", &im2col);
  library.def("col2im(Tensor rows, int[4] sizes, int[8] window) -> Tensor", &col2im);
  library.def(
      "elementwise(Tensor[] inputs, float[] constants, int[] steps, int[] outputs, "
      "int[] dtypes) -> Tensor[]",
      &elementwise);
  library.def(
      "cross_entropy(Tensor logits, Tensor target, int reduction, int ignored) "
      "-> (Tensor, Tensor, Tensor)",
      &cross_entropy);
  library.def(
      "cross_entropy_backward(Tensor gradient, Tensor logits, Tensor target, int reduction, "
      "int ignored, Tensor count, Tensor scales) -> Tensor",
      &cross_entropy_backward);
  library.def(
      "head_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? rows, "
      "float scale, float cap, int reduction, int ignored, ScalarType dtype, Tensor? gradient, "
      "Tensor? count, bool[3] wanted, Tensor(a!)? weight_sum, bool transposes_sum, int kernel) "
      "-> (Tensor, Tensor, Tensor, Tensor)",
      &head_loss);
  library.def("row_indices(Tensor matrix) -> Tensor", &row_indices);
  library.def("mean_squared_error(Tensor x, Tensor target) -> Tensor", &mean_squared_error);
  library.def("mean_squared_error_backward(Tensor gradient, Tensor x, Tensor target) -> Tensor",
              &mean_squared_error_backward);
  library.def(
      "short_attention(Tensor query, Tensor key, Tensor value, bool is_causal, Tensor? mask, "
      "float? scale, int[] strides) -> (Tensor, Tensor)",
      &short_attention);
  library.def(
      "short_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, "
      "Tensor output, Tensor log_sums, bool is_causal, Tensor? mask, float? scale, int[] strides) "
      "-> (Tensor, Tensor, Tensor)",
      &short_attention_backward);
  library.def(
      "batch_norm(Tensor images, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
      "Tensor(b!)? running_variance, float momentum, float epsilon) -> (Tensor, Tensor, Tensor)",
      &normalize_batch);
  library.def(
      "batch_norm_backward(Tensor gradient, Tensor images, Tensor? weight, Tensor mean, "
      "Tensor inverse_deviation) -> (Tensor, Tensor, Tensor)",
      &normalize_batch_backward);
  library.def("max_pool(Tensor images, int[8] window) -> (Tensor, Tensor)", &max_pool);
  library.def(
      "packed_matmul(Tensor rows, Tensor panels, int[4] layout, Tensor? bias, int activation, "
      "int[]? sizes, Tensor? addend, bool addend_is_first, Tensor? factor_panels) -> Tensor",
      &packed_matmul);
  library.def(
      "packed_grouped_matmul(Tensor rows, Tensor panels, int[4] layout, Tensor ends) -> Tensor",
      &packed_grouped_matmul);
  library.def(
      "packed_matmuls(Tensor rows, Tensor[] panels, int[] layouts, Tensor?[] biases, int[] sizes) "
      "-> Tensor[]",
      &packed_matmuls);
  library.def("packed_lookup(Tensor panels, int[4] layout, Tensor indices) -> Tensor",
              &packed_lookup);
  library.def(
      "dequantize(Tensor values, Tensor? scales, int depth, int group_depth, ScalarType dtype, "
      "Tensor? indices) -> Tensor",
      &dequantize);
}

}  // namespace tugline
