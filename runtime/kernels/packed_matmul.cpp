#include "runtime/kernels/packed_matmul.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "runtime/base/pages.h"
#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/share_work.h"

namespace tugline {
namespace {

// A thread makes one tile of the result at a time. oneDNN waits for each panel, and so needs more
// rows to make up for that.
constexpr int64_t kTileRows = 72;
constexpr int64_t kOnednnTileRows = 528;
constexpr int64_t kTileColumns = 384;
// What oneDNN keeps in AVX-512's registers.
constexpr int64_t kOnednnColumns = 64;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

std::string_view matmul_setting() {
  const char* setting = std::getenv("TUGLINE_MATMUL");
  return setting != nullptr ? setting : "";
}

int64_t panel_width() {
#ifdef __x86_64__
  if (static_cast<bool>(__builtin_cpu_supports("avx512f"))) return kOnednnColumns;
#endif
  return matmul_setting() == "onednn" ? kOnednnColumns : kStripColumns;
}

void multiply_in_tiles(const Product& product, int64_t rows) {
  const int64_t most = product.width == kStripColumns ? kTileRows : kOnednnTileRows;
  const int64_t height = divide_up(rows, divide_up(rows, most) * kRowsAtOnce) * kRowsAtOnce;
  const int64_t down = divide_up(rows, height);
  // Narrower ones, where there would be too few to share.
  const int64_t breadth = down > 2 ? kTileColumns : kTileColumns / 2;
  share_work(down * divide_up(product.columns, breadth), [&](int64_t index) {
    const int64_t top = index % down * height;
    const int64_t left = index / down * breadth;
    compute_tile(product, {top, std::min(top + height, rows), left,
                           std::min(left + breadth, product.columns)});
  });
}

}  // namespace

bool is_worth_packing(const at::Tensor& matrix) {
  return vector::are_fast() && matmul_setting() != "blas" && matrix.scalar_type() == at::kFloat &&
         matrix.size(0) > 0 && matrix.size(1) >= kStripColumns;
}

at::Tensor pack_matrix(const at::Tensor& matrix) {
  const int64_t width = panel_width();
  const int64_t count = divide_up(matrix.size(1), width);
  auto pages = std::make_shared<Pages>(count * matrix.size(0) * width * sizeof(float));
  at::Tensor panels = at::from_blob(
      pages->data(), {count, matrix.size(0), width}, [pages](void*) {}, at::kFloat);
  for (int64_t i = 0; i < count; ++i) {
    const at::Tensor part = matrix.slice(1, i * width, (i + 1) * width);
    panels[i].narrow(1, 0, part.size(1)).copy_(part);
  }
  return panels;
}

at::Tensor packed_product(const at::Tensor& rows, const at::Tensor& panels, int64_t columns,
                          const std::optional<at::Tensor>& bias, int64_t activation,
                          at::OptionalIntArrayRef sizes, const std::optional<at::Tensor>& addend,
                          bool addend_is_first) {
  TORCH_CHECK(rows.dim() == 2 && rows.size(1) == panels.size(1), "sizes ", rows.sizes(), " and [",
              panels.size(1), ", ", columns, "] cannot be multiplied");
  const at::Tensor dense_rows = rows.contiguous();
  const at::Tensor dense_bias = bias ? bias->contiguous() : at::Tensor();
  at::Tensor result = at::empty({rows.size(0), columns}, at::kFloat);
  if (sizes) result = result.view(*sizes);
  const bool adds_in_tiles = addend && addend->scalar_type() == at::kFloat &&
                             addend->sizes() == result.sizes() && addend->is_contiguous() &&
                             !addend->is_neg();
  if (result.numel() > 0) {
    multiply_in_tiles({.rows = dense_rows.const_data_ptr<float>(),
                       .panels = panels.const_data_ptr<float>(),
                       .bias = bias ? dense_bias.const_data_ptr<float>() : nullptr,
                       .addend = adds_in_tiles ? addend->const_data_ptr<float>() : nullptr,
                       .result = result.mutable_data_ptr<float>(),
                       .depth = panels.size(1),
                       .columns = columns,
                       .width = panels.size(2),
                       .activation = static_cast<Activation>(activation)},
                      rows.size(0));
  }
  if (!addend || adds_in_tiles) return result;
  return addend_is_first ? addend->add(result) : result.add(*addend);
}

at::Tensor packed_lookup(const at::Tensor& panels, int64_t columns, const at::Tensor& indices) {
  const int64_t depth = panels.size(1);
  const int64_t width = panels.size(2);
  const at::Tensor wanted = indices.to(at::kLong).contiguous();
  at::DimVector sizes(indices.sizes());
  sizes.push_back(depth);
  at::Tensor result = at::empty(sizes, at::kFloat);
  float* target = result.mutable_data_ptr<float>();
  for (const int64_t index : c10::IntArrayRef(wanted.const_data_ptr<int64_t>(), wanted.numel())) {
    TORCH_CHECK_INDEX(index >= 0 && index < columns, "index out of range: ", index,
                      " is not one of the embedding's ", columns, " rows");
    const float* source =
        panels.const_data_ptr<float>() + index / width * depth * width + index % width;
    for (int64_t k = 0; k < depth; ++k) *target++ = source[k * width];
  }
  return result;
}

}  // namespace tugline
