#include "runtime/kernels/packed_matmul.h"

#include <ATen/ops/from_blob.h>

#include <cstdlib>
#include <memory>
#include <string_view>

#include "runtime/base/pages.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel_matmul.h"

namespace tugline {
namespace {

/// A narrower weight would be mostly padding.
constexpr int64_t kMinPackedColumns = 16;
/// oneDNN keeps this many columns in AVX-512's registers.
constexpr int64_t kOnednnPanelWidth = 64;

std::string_view matmul_setting() {
  const char* setting = std::getenv("TUGLINE_MATMUL");
  return setting != nullptr ? setting : "";
}

cpu::Panels panels_of(const at::Tensor& panels) {
  const int64_t width = panels.size(2);
  return {floats_of(panels), width, panels.size(1) * width};
}

}  // namespace

bool is_worth_packing(const at::Tensor& matrix) {
  return cpu::are_fast() && matmul_setting() != "blas" && matrix.scalar_type() == at::kFloat &&
         matrix.size(0) > 0 && matrix.size(1) >= kMinPackedColumns;
}

at::Tensor pack_matrix(const at::Tensor& matrix) {
  const bool uses_onednn = cpu::kernels().simd_width == 16 || matmul_setting() == "onednn";
  const int64_t width = uses_onednn ? kOnednnPanelWidth : cpu::kernels().panel_width;
  const int64_t count = cpu::ceil_div(matrix.size(1), width);
  auto pages = std::make_shared<Pages>(count * matrix.size(0) * width * sizeof(float));
  at::Tensor panels = at::from_blob(
      pages->data(), {count, matrix.size(0), width}, [pages](void*) {}, at::kFloat);
  for (int64_t i = 0; i < count; ++i) {
    const at::Tensor part = matrix.slice(1, i * width, (i + 1) * width);
    panels[i].narrow(1, 0, part.size(1)).copy_(part);
  }
  return panels;
}

at::Tensor packed_matmul(const at::Tensor& rows, const at::Tensor& panels, int64_t columns,
                         const std::optional<at::Tensor>& bias, int64_t activation,
                         at::OptionalIntArrayRef sizes, const std::optional<at::Tensor>& addend,
                         bool addend_is_first) {
  TORCH_CHECK(rows.dim() == 2 && rows.size(1) == panels.size(1), "sizes ", rows.sizes(), " and [",
              panels.size(1), ", ", columns, "] cannot be multiplied");
  const at::Tensor dense_rows = rows.contiguous();
  const at::Tensor dense_bias = bias ? bias->contiguous() : at::Tensor();
  at::Tensor result = new_floats({rows.size(0), columns});
  if (sizes) result = result.view(*sizes);
  const bool fuses_addend = addend && addend->scalar_type() == at::kFloat &&
                            addend->sizes() == result.sizes() && addend->is_contiguous() &&
                            !addend->is_neg();
  if (result.numel() > 0) {
    parallel_matmul({rows.size(0),
                     rows.size(1),
                     columns,
                     {floats_of(dense_rows), rows.size(1), 1},
                     panels_of(panels),
                     {result.mutable_data_ptr<float>(), columns, 1},
                     {.bias = bias ? floats_of(dense_bias) : nullptr,
                      .activation = static_cast<Activation>(activation),
                      .addend = fuses_addend ? floats_of(*addend) : nullptr}});
  }
  if (!addend || fuses_addend) return result;
  return addend_is_first ? addend->add(result) : result.add(*addend);
}

at::Tensor packed_lookup(const at::Tensor& panels, int64_t columns, const at::Tensor& indices) {
  const int64_t depth = panels.size(1);
  const cpu::Panels weight = panels_of(panels);
  const at::Tensor wanted = indices.to(at::kLong).contiguous();
  at::DimVector sizes(indices.sizes());
  sizes.push_back(depth);
  at::Tensor result = new_floats(sizes);
  float* target = result.mutable_data_ptr<float>();
  for (const int64_t index : c10::IntArrayRef(wanted.const_data_ptr<int64_t>(), wanted.numel())) {
    TORCH_CHECK_INDEX(index >= 0 && index < columns, "index out of range: ", index,
                      " is not one of the embedding's ", columns, " rows");
    const float* source = weight.from(0, index).data;
    for (int64_t k = 0; k < depth; ++k) *target++ = source[k * weight.width];
  }
  return result;
}

}  // namespace tugline
