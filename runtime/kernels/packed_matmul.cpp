#include "runtime/kernels/packed_matmul.h"

#include <ATen/InferSize.h>
#include <ATen/ops/from_blob.h>

#include <cstdlib>
#include <span>

#include "runtime/base/pages.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/parallel_matmul.h"

namespace tugline {
namespace {

constexpr int64_t kPanelAlignment = 64;

cpu::Panels empty_panels_for(const EncodedMatrix& matrix, int64_t width) {
  return {nullptr, matrix.encoding(), width, matrix.depth, matrix.group_depth};
}

int64_t stack_size(const at::Tensor& matrices) {
  return matrices.dim() == 3 ? matrices.size(0) : 1;
}

/// One matrix of a stack, with elements of `Number`'s size.
template <class Number>
cpu::MatrixOf<const Number> matrix_in(const at::Tensor& stack, int64_t index) {
  return {static_cast<const Number*>(stack.const_data_ptr()) + index * stack.stride(0),
          stack.stride(-2), stack.stride(-1)};
}

/// Copies `depth` numbers from each of `count` rows of `source` into the columns of a panel.
template <class Number>
void transpose_into(std::byte* target, int64_t width, cpu::MatrixOf<const Number> source,
                    int64_t count, int64_t depth) {
  auto* numbers = reinterpret_cast<Number*>(target);
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t i = 0; i < count; ++i) numbers[k * width + i] = *source.from(i, k).data;
  }
}

/// Fills a panel of zeros with the columns from `first` on.
void pack_panel(const EncodedMatrix& matrix, int64_t index, int64_t first, int64_t width,
                std::byte* target) {
  const cpu::Panels panel = empty_panels_for(matrix, width);
  const int64_t count = std::min(width, matrix.columns() - first);
  auto copy = [&]<class Number>(Number, const at::Tensor& source, int64_t k, int64_t depth) {
    transpose_into(target, width, matrix_in<Number>(source, index).from(first, k), count, depth);
    target += depth * width * sizeof(Number);
  };
  if (panel.encoding == cpu::Encoding::kFloat32) return copy(0.F, matrix.values, 0, matrix.depth);
  if (!has_scales(panel.encoding)) return copy(uint16_t{}, matrix.values, 0, matrix.depth);
  const auto bytes = matrix_in<uint8_t>(matrix.values, index).from(first, 0);
  for (int64_t start = 0; start < matrix.depth; start += matrix.group_depth) {
    const int64_t end = std::min(start + matrix.group_depth, matrix.depth);
    copy(uint16_t{}, matrix.scales, start / matrix.group_depth, 1);
    if (panel.encoding == cpu::Encoding::kInt8) {
      copy(uint8_t{}, matrix.values, start, end - start);
      continue;
    }
    for (int64_t k = start; k < end; ++k) {
      auto value = [&](int64_t i) {
        return i < count ? *bytes.from(i, k / 2).data >> k % 2 * 4 & 15 : 0;
      };
      for (int64_t i = 0; i < width / 2; ++i)
        *target++ = static_cast<std::byte>(value(i) | value(i + width / 2) << 4);
    }
  }
}

struct PackedWeight {
  cpu::Panels panels;
  int64_t columns;
};

/// A stored program could call these ops with anything, so they check what the kernels rely on.
PackedWeight packed_weight(const at::Tensor& panels, at::IntArrayRef layout, int64_t dims = 2) {
  TORCH_CHECK(layout.size() == 4 && panels.is_cpu() && panels.scalar_type() == at::kByte &&
                  panels.dim() == dims && panels.is_contiguous() && layout[0] > 0 &&
                  layout[0] <= panels.numel() && layout[1] > 0 && layout[1] <= INT32_MAX &&
                  layout[2] >= 0 && layout[2] <= static_cast<int64_t>(cpu::Encoding::kInt4) &&
                  layout[3] > 0 && cpu::kGroupDepth % layout[3] == 0,
              "these are not the panels of a matrix");
  const cpu::Panels weight{static_cast<const std::byte*>(panels.const_data_ptr()),
                           static_cast<cpu::Encoding>(layout[2]), cpu::kernels().panel_width,
                           layout[0], layout[3]};
  TORCH_CHECK(panels.size(-2) == cpu::ceil_div(layout[1], weight.width) &&
                  panels.size(-1) == weight.panel_bytes(),
              "panels of the sizes ", panels.sizes(), " cannot have the layout ", layout);
  return {weight, layout[1]};
}

/// `rows` are contiguous, and `result` has room.
cpu::Matmul matmul_of(const at::Tensor& rows, const PackedWeight& weight,
                      const at::Tensor& result) {
  const int64_t depth = weight.panels.depth;
  TORCH_CHECK(rows.dim() >= 2 && rows.size(-1) == depth, "sizes ", rows.sizes(), " and [", depth,
              ", ", weight.columns, "] cannot be multiplied");
  return {rows.numel() / depth, depth,
          weight.columns,       {floats_of(rows), depth, 1},
          weight.panels,        {result.mutable_data_ptr<float>(), weight.columns, 1}};
}

}  // namespace

bool packs_float32() {
  const char* setting = std::getenv("TUGLINE_MATMUL");
  return setting == nullptr || *setting == '\0';
}

std::vector<int64_t> packed_layout(const EncodedMatrix& matrix) {
  return {matrix.depth, matrix.columns(), static_cast<int64_t>(matrix.encoding()),
          matrix.group_depth};
}

MatrixPacker::MatrixPacker(int64_t capacity, int64_t width)
    : pages_(std::make_shared<Pages>(capacity)), width_(width) {}

int64_t MatrixPacker::bytes_for(const EncodedMatrix& matrix, int64_t width) {
  const int64_t panels = stack_size(matrix.values) * cpu::ceil_div(matrix.columns(), width);
  return cpu::ceil_div(panels * empty_panels_for(matrix, width).panel_bytes(), kPanelAlignment) *
         kPanelAlignment;
}

at::Tensor MatrixPacker::pack(const EncodedMatrix& matrix) {
  std::byte* start = pages_->data() + used_;
  used_ += bytes_for(matrix, width_);
  TORCH_INTERNAL_ASSERT(used_ <= static_cast<int64_t>(pages_->size()));
  const int64_t count = cpu::ceil_div(matrix.columns(), width_);
  const int64_t bytes = empty_panels_for(matrix, width_).panel_bytes();
  parallel_for_ranges(stack_size(matrix.values) * count, bytes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      pack_panel(matrix, i / count, i % count * width_, width_, start + i * bytes);
  });
  std::vector<int64_t> sizes = matrix.values.sizes().vec();
  sizes.rbegin()[1] = count;
  sizes.back() = bytes;
  return at::from_blob(
      start, sizes, [pages = pages_](void*) {}, at::kByte);
}

at::Tensor packed_matmul(const at::Tensor& rows, const at::Tensor& panels, at::IntArrayRef layout,
                         const std::optional<at::Tensor>& bias, int64_t activation,
                         at::OptionalIntArrayRef sizes, const std::optional<at::Tensor>& addend,
                         bool addend_is_first, const std::optional<at::Tensor>& factor_panels) {
  const PackedWeight weight = packed_weight(panels, layout);
  TORCH_CHECK(!bias || bias->numel() == weight.columns, "the bias does not fit the matrix");
  const at::Tensor dense_rows = rows.contiguous();
  const at::Tensor dense_bias = bias ? bias->contiguous() : at::Tensor();
  const int64_t row_count = rows.numel() / weight.panels.depth;
  const int64_t count = row_count * weight.columns;
  at::Tensor result = sizes ? new_floats(at::infer_size_dv(*sizes, count))
                            : new_floats({row_count, weight.columns});
  const bool fuses_addend = addend && addend->scalar_type() == at::kFloat &&
                            addend->sizes() == result.sizes() && addend->is_contiguous() &&
                            !addend->is_neg() && !factor_panels;
  cpu::Matmul matmul = matmul_of(dense_rows, weight, result);
  matmul.epilogue = {.bias = bias ? floats_of(dense_bias) : nullptr,
                     .activation = static_cast<Activation>(activation),
                     .addend = fuses_addend ? floats_of(*addend) : nullptr};
  if (count > 0 && factor_panels) {
    const at::Tensor factor = new_floats({count});
    matmul.epilogue.factor = floats_of(factor);
    parallel_matmul(matmul_of(dense_rows, packed_weight(*factor_panels, layout), factor), matmul);
  } else if (count > 0) {
    parallel_matmul(matmul);
  }
  if (!addend || fuses_addend) return result;
  return addend_is_first ? addend->add(result) : result.add(*addend);
}

std::vector<at::Tensor> packed_matmuls(const at::Tensor& rows, at::TensorList panels,
                                       at::IntArrayRef layouts,
                                       const c10::List<std::optional<at::Tensor>>& biases,
                                       at::IntArrayRef sizes) {
  const at::Tensor dense_rows = rows.contiguous();
  std::vector<at::Tensor> results, dense_biases;
  results.reserve(panels.size());
  c10::SmallVector<cpu::Matmul, 3> matmuls;
  for (size_t i = 0; i < panels.size(); ++i) {
    auto share_of = [&](at::IntArrayRef all) {
      const size_t each = all.size() / panels.size();
      return all.slice(i * each, each);
    };
    const PackedWeight weight = packed_weight(panels[i], share_of(layouts));
    const int64_t count = rows.numel() / weight.panels.depth * weight.columns;
    results.push_back(new_floats(at::infer_size_dv(share_of(sizes), count)));
    matmuls.push_back(matmul_of(dense_rows, weight, results.back()));
    if (const std::optional<at::Tensor> bias = biases.get(i); bias && bias->defined()) {
      TORCH_CHECK(bias->numel() == weight.columns, "the bias does not fit the matrix");
      matmuls.back().epilogue.bias = floats_of(dense_biases.emplace_back(bias->contiguous()));
    }
  }
  if (rows.numel() > 0) parallel_matmuls({matmuls.data(), matmuls.size()});
  return results;
}

at::Tensor packed_grouped_matmul(const at::Tensor& rows, const at::Tensor& panels,
                                 at::IntArrayRef layout, const at::Tensor& ends) {
  PackedWeight weight = packed_weight(panels, layout, 3);
  TORCH_CHECK(ends.numel() == panels.size(0), "there are ", ends.numel(), " groups of rows for ",
              panels.size(0), " matrices");
  const at::Tensor dense_rows = rows.contiguous();
  const at::Tensor dense_ends = ends.to(at::kInt).contiguous();
  at::Tensor result = new_floats({rows.size(0), weight.columns});
  int64_t begin = 0;
  for (const int64_t end : std::span(dense_ends.const_data_ptr<int32_t>(), ends.numel())) {
    TORCH_CHECK(begin <= end && end <= rows.size(0), "a group has the rows from ", begin, " to ",
                end, ", of ", rows.size(0));
    const cpu::Matmul whole = matmul_of(dense_rows, weight, result);
    if (begin < end) parallel_matmul(whole.part(begin, end - begin, 0, weight.columns));
    begin = end;
    weight.panels.data += panels.size(1) * panels.size(2);
  }
  if (begin < rows.size(0)) result.slice(0, begin).zero_();
  return result;
}

at::Tensor packed_lookup(const at::Tensor& panels, at::IntArrayRef layout,
                         const at::Tensor& indices) {
  const PackedWeight weight = packed_weight(panels, layout);
  const int64_t depth = weight.panels.depth;
  const at::Tensor dense_indices = indices.to(at::kLong).contiguous();
  const c10::IntArrayRef wanted(dense_indices.const_data_ptr<int64_t>(), indices.numel());
  for (const int64_t index : wanted) {
    TORCH_CHECK_INDEX(index >= 0 && index < weight.columns, "index out of range: ", index,
                      " is not one of the embedding's ", weight.columns, " rows");
  }
  at::DimVector sizes(indices.sizes());
  sizes.push_back(depth);
  at::Tensor result = new_floats(sizes);
  float* target = result.mutable_data_ptr<float>();
  parallel_for_ranges(indices.numel(), depth * weight.panels.width,
                      [&](int64_t begin, int64_t end) {
                        for (int64_t i = begin; i < end; ++i)
                          cpu::kernels().read_column(weight.panels, wanted[i], target + i * depth);
                      });
  return result;
}

}  // namespace tugline
