#include "runtime/kernels/row_sums.h"

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/halves.h"
#include "runtime/kernels/parallel.h"

namespace tugline {

void add_all_rows(const at::Tensor& sum, const at::Tensor& rows) {
  const at::Tensor dense = widened(rows);
  const int64_t width = dense.size(1);
  TORCH_CHECK(sum.is_contiguous() && sum.numel() == width, "rows of sizes ", rows.sizes(),
              " do not add up to sizes ", sum.sizes());
  parallel_for_ranges(width, dense.size(0), [&](int64_t begin, int64_t end) {
    cpu::kernels().add_rows({floats_of(dense) + begin, width, 1}, dense.size(0), end - begin,
                            sum.mutable_data_ptr<float>() + begin);
  });
}

void add_to_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& indices,
                 int64_t padding) {
  const at::Tensor dense = widened(rows);
  const at::Tensor ids = indices.to(at::kLong).contiguous();
  const int64_t width = table.size(1);
  TORCH_CHECK(table.is_contiguous() && dense.numel() == ids.numel() * width, "rows of sizes ",
              rows.sizes(), " do not fit a table of sizes ", table.sizes());
  const float* row = floats_of(dense);
  for (const int64_t index : c10::IntArrayRef(ids.const_data_ptr<int64_t>(), ids.numel())) {
    TORCH_CHECK_INDEX(index >= 0 && index < table.size(0), "index out of range: ", index);
    float* sum = table.mutable_data_ptr<float>() + index * width;
    if (index != padding) cpu::kernels().apply(cpu::Operation::kAdd, sum, row, sum, width);
    row += width;
  }
}

}  // namespace tugline
